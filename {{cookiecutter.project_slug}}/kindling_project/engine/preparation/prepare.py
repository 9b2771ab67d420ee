"""The last stage before training. It splits the rows, fits the statistics and runs the checks."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..cache import Cache
from ..files import read_json, write_json
from ..fingerprints import code_state, section_state
from ..preprocessing.encoding import Encoder
from ..preprocessing.rows import Examples, Rows, Stats
from ..settings import DataSettings
from ..table_files import write_table
from . import checks
from .checks import Findings
from .earlier import Ancestors, OwnSplits
from .identities import Identities
from .lineage import Lineage
from .splits import DROPPED, SPLITS, TRAIN
from .splitter import Splitter
from .stored_examples import StoredExamples


@dataclass
class Prepared:
    #: Every input row, in the form that sources/standard.py describes.
    source: pa.Table
    #: The rows that could be read, encoded. Their `index` column points into `source`.
    examples: Examples
    encoder: Encoder
    #: For each example, an index into SPLITS.
    splits: np.ndarray
    #: What the checks found, with a `fingerprint` of the rows, their labels and their splits.
    report: Findings
    #: The cache entry that holds splits.csv.
    folder: Path
    identities: Identities

    @property
    def stats(self) -> Stats:
        return self.encoder.preprocessor.stats

    @cached_property
    def loss_terms(self) -> np.ndarray | None:
        return self.encoder.preprocessor.loss_terms(self.examples, self.splits)

    def rows(self, split: str) -> np.ndarray:
        """Returns the numbers of the examples that a split's batches are made of."""
        inside = self.splits == SPLITS.index(split)
        if self.loss_terms is not None:
            inside &= self.loss_terms > 0
        return np.flatnonzero(inside)

    @property
    def held_out(self) -> np.ndarray:
        """A mask of the examples in this run's fold, or of all usable ones if it has no fold."""
        if fold_split := self.report["fold_split"]:
            return self.splits == SPLITS.index(fold_split)
        return self.splits != DROPPED

    @property
    def clusters(self) -> np.ndarray:
        """A number for each example. Examples that are not independent of each other share one."""
        return np.load(self.folder / "clusters.npy")

    def lineage(self, settings: DataSettings) -> Lineage:
        """Returns a record of these rows and their splits, for runs that start from this one."""
        splits = np.full(len(self.source), DROPPED)
        splits[self.examples.column("index").to_numpy()] = self.splits
        return Lineage.of(self.identities, splits, self.stats, settings)

    def first_rows(self, count: int) -> tuple[pa.Table, Rows]:
        """Returns the first training rows as they were read, and as they are encoded."""
        rows = Rows(self.examples, np.flatnonzero(self.splits == TRAIN)[:count])
        index = rows.array("index")
        return self.source.slice(0, index.max(initial=0) + 1).take(index), rows

    def ids(self, examples: np.ndarray) -> list[str]:
        index = Rows(self.examples, examples).array("index")
        return [self.source["row"][row].as_py() for row in index]


def split_and_fit(
    encoded: StoredExamples, stats: Stats | None, earlier: OwnSplits | Ancestors | None
) -> Prepared:
    """Splits the examples and fits the statistics, unless a trained model's `stats` are given."""
    source = encoded.rows.source
    settings, preprocessor = source.settings, source.preprocessor
    cache = Cache(settings.cache_dir, settings.shared_cache)
    table = encoded.rows.dataset.data.table
    examples = Examples(encoded.dataset.data)
    identities = Identities(table, preprocessor, source.request, cache, encoded.folder)

    def build(folder: Path) -> None:
        unfitted = Encoder(preprocessor, read_json(encoded.folder / "schema.json"))
        splitter = Splitter(table, examples, unfitted, settings, source.request)
        splits = splitter.split(earlier, identities)
        np.save(folder / "splits.npy", splits)
        np.save(folder / "clusters.npy", splitter.spread(splitter.clusters, -1))
        write_table(folder / "splits.csv", [splitter.listing(splits)])
        fitted = stats or unfitted.fit(Rows(examples, np.flatnonzero(splits == TRAIN)))
        write_json(folder / "stats.json", fitted)
        findings = checks.report(splitter, splits, preprocessor.with_stats(fitted))
        write_json(folder / "report.json", findings)

    values = vars(preprocessor).items()
    options = {name: value for name, value in values if isinstance(value, str | int | float)}
    key = [encoded.folder.name, settings.split, settings.max_dropped, options]
    key += [code_state(split_and_fit), section_state(settings.preprocessor)]
    folder = cache.entry("splits", [*key, earlier and earlier.state], build)
    encoder = Encoder(preprocessor, read_json(folder / "stats.json"))
    splits = np.load(folder / "splits.npy")
    report = read_json(folder / "report.json")
    return Prepared(table, examples, encoder, splits, report, folder, identities)
