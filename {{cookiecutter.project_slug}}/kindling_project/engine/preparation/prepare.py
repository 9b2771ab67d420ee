"""All that happens before training: read, encode, split, fit on train, check."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..cache import Cache
from ..files import read_json, write_json
from ..fingerprints import code_state, section_state
from ..preprocessing.encoding import Encoder
from ..preprocessing.preprocessor import Preprocessor, Stats
from ..preprocessing.rows import Examples, Rows
from ..settings import DataSettings
from ..sources.base import Part, Request
from ..table_files import write_table
from . import checks
from .census import Census
from .earlier import Ancestors, OwnSplits
from .identities import Identities
from .lineage import Lineage
from .splits import DROPPED, SPLITS, TRAIN
from .stored_examples import store_examples
from .stored_rows import open_entry, store_rows


@dataclass
class Prepared:
    #: Every input row, as sources/standard.py describes.
    source: pa.Table
    #: The rows that could be read, encoded. Their `index` column points into `source`.
    examples: Examples
    encoder: Encoder
    #: For each example, an index into SPLITS.
    splits: np.ndarray
    #: The findings of the checks, and a `fingerprint` of the rows, their labels and their splits.
    report: dict[str, Any]
    #: The cache entry that holds splits.csv.
    folder: Path
    identities: Identities

    @property
    def stats(self) -> Stats:
        return self.encoder.preprocessor.stats

    @cached_property
    def loss_terms(self) -> np.ndarray | None:
        return self.encoder.preprocessor.loss_terms(self.examples, self.splits)

    def batched(self, split: str) -> np.ndarray:
        """A mask of the examples that a split's batches are made of."""
        inside = self.splits == SPLITS.index(split)
        return inside if self.loss_terms is None else inside & (self.loss_terms > 0)

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.batched(split))

    @property
    def clusters(self) -> np.ndarray:
        """For each example a number, shared by those that are no independent observations."""
        return np.load(self.folder / "clusters.npy")

    def lineage(self, settings: DataSettings) -> Lineage:
        """The record of these rows and their splits, for runs that start from this one."""
        splits = np.full(len(self.source), DROPPED)
        splits[self.examples.column("index").to_numpy()] = self.splits
        return Lineage.of(self.identities, splits, settings)

    def ids(self, examples: np.ndarray) -> list[str]:
        index = Rows(self.examples, examples).array("index")
        return [self.source["row"][row].as_py() for row in index]


def prepare(
    parts: list[Part],
    request: Request,
    preprocessor: Preprocessor,
    settings: DataSettings,
    origin: object = None,
    stats: Stats | None = None,
    earlier: OwnSplits | Ancestors | None = None,
) -> Prepared:
    """With the `stats` of a trained model, nothing is fitted."""
    cache = Cache(settings.cache_dir)
    stored = store_rows(parts, request, settings, cache, origin)
    rows = open_entry(stored)
    encoded = store_examples(stored, rows, preprocessor, settings, cache, stats)
    source, examples = rows.data.table, Examples(open_entry(encoded).data)
    identities = Identities(source, preprocessor, cache, encoded)

    def build(folder: Path) -> None:
        encoder = Encoder(preprocessor, read_json(encoded / "schema.json"))
        census = Census(source, examples, encoder, settings)
        splits = census.split(earlier, identities)
        np.save(folder / "splits.npy", splits)
        np.save(folder / "clusters.npy", census.spread(census.clusters, -1))
        write_table(folder / "splits.csv", [census.listing(splits)])
        preprocessor.stats = stats or encoder.fit(Rows(examples, np.flatnonzero(splits == TRAIN)))
        write_json(folder / "stats.json", preprocessor.stats)
        write_json(folder / "report.json", checks.report(census, splits))

    options = {k: v for k, v in vars(preprocessor).items() if isinstance(v, str | int | float)}
    key = [encoded.name, settings.split, settings.max_dropped, options, code_state(prepare)]
    key += [section_state(settings.preprocessor), earlier and earlier.state]
    folder = cache.entry("splits", key, build)
    encoder = Encoder(preprocessor, read_json(folder / "stats.json"))
    splits = np.load(folder / "splits.npy")
    report = read_json(folder / "report.json")
    return Prepared(source, examples, encoder, splits, report, folder, identities)
