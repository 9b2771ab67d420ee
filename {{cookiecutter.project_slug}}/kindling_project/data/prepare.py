"""All that happens before training: read, encode, split, fit on train, check."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from ..errors import UserError
from ..files import read_json, write_json
from . import cells, checks, duplicates, stages
from .cache import Cache, code_state, digest
from .encoding import Encoder
from .preprocessor import Preprocessor, Stats
from .rows import Examples, Rows
from .settings import DataSettings
from .sources.base import Part, Request
from .splits import DROPPED, SPLITS, TEST, TRAIN, VALIDATION, Labels, make_splits
from .tables import write_table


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

    @property
    def stats(self) -> Stats:
        return self.encoder.preprocessor.stats

    @cached_property
    def units(self) -> np.ndarray | None:
        return self.encoder.preprocessor.units(self.examples, self.splits)

    def batched(self, split: str) -> np.ndarray:
        """A mask of the examples that a split's batches are made of."""
        inside = self.splits == SPLITS.index(split)
        return inside if self.units is None else inside & (self.units > 0)

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.batched(split))

    @property
    def clusters(self) -> np.ndarray:
        """For each example a number, shared by those that are no independent observations."""
        return np.load(self.folder / "clusters.npy")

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
) -> Prepared:
    """With the `stats` of a trained model, nothing is fitted."""
    cache = Cache(settings.cache_dir)
    entry = stages.read(parts, request, settings, cache, origin)
    rows, encoded, found, name = stages.encode(entry, preprocessor, settings, cache, stats)
    source, examples = rows.data.table, Examples(encoded.data)

    def build(folder: Path) -> None:
        splitter = _Splitter(source, examples, Encoder(preprocessor, found), settings)
        splits = splitter.split()
        np.save(folder / "splits.npy", splits)
        np.save(folder / "clusters.npy", splitter.spread(splitter.clusters, -1))
        write_table(folder / "splits.csv", [splitter.listing(splits)])
        train = Rows(examples, np.flatnonzero(splits == TRAIN))
        preprocessor.stats = stats or splitter.encoder.fit(train)
        write_json(folder / "stats.json", preprocessor.stats)
        write_json(folder / "report.json", splitter.report(splits))

    options = {k: v for k, v in vars(preprocessor).items() if isinstance(v, str | int | float)}
    folder = cache.entry(
        "splits", [name, settings.split, settings.max_dropped, options, code_state(prepare)], build
    )
    encoder = Encoder(preprocessor, read_json(folder / "stats.json"))
    splits, report = np.load(folder / "splits.npy"), read_json(folder / "report.json")
    return Prepared(source, examples, encoder, splits, report, folder)


def class_labels(examples: Examples) -> Labels:
    """The classes to stratify by and to balance over. Regression has none."""
    if "stratum" in examples:
        return Labels(np.arange(len(examples)), examples.column("stratum").to_numpy())
    if "label" not in examples or pa.types.is_floating((column := examples.column("label")).type):
        return Labels(np.zeros(0, int), np.zeros(0, int))
    if pa.types.is_integer(column.type):
        return Labels(np.arange(len(examples)), column.to_numpy())
    return Labels(pc.list_parent_indices(column).to_numpy(), pc.list_flatten(column).to_numpy())


class _Splitter:
    """Splits and checks the usable examples. Its arrays have one entry for each of those."""

    def __init__(
        self, source: pa.Table, examples: Examples, encoder: Encoder, settings: DataSettings
    ) -> None:
        self.source, self.examples, self.encoder, self.settings = (
            source,
            examples,
            encoder,
            settings,
        )
        self.index = examples.column("index").to_numpy()
        where = np.full(len(source), -1)
        where[self.index] = np.arange(len(self.index))
        self.where = pa.array(where, mask=where < 0)
        self.reasons = pc.coalesce(source["reason"], examples.column("reason").take(self.where))
        checks.check_dropped(source, self.reasons, settings)
        self.usable = examples.column("reason").is_null().to_numpy(False)
        self.labels = class_labels(examples).within(self.usable)
        self.ids = self.cells("row")
        self.copies, self.alike = duplicates.number(self.encoded("key")), 0
        #: Other numbers that tie rows together, by what such rows share.
        self.ties: dict[str, np.ndarray] = {}
        if "look" in examples:
            near, self.alike = duplicates.near_duplicates(self.encoded("look"))
            if "shared" in examples:
                self.ties["an image"] = duplicates.join([self.encoded("shared"), near])
            else:
                self.copies = duplicates.join([self.copies, near])
        if "group" in source.column_names:  # 'Acme' and 'ACME' are one customer
            groups = pc.utf8_lower(self.cells("group")).to_numpy(False)
            self.ties["a group"] = pd.factorize(groups)[0]
        alone = np.arange(len(self.copies))
        together = [self.copies if settings.split.duplicates_together else alone]
        self.clusters = (
            duplicates.join([*together, *self.ties.values()]) if self.ties else together[0]
        )

    def spread(self, values: np.ndarray, unusable: int) -> np.ndarray:
        """The values with an entry for every example."""
        result = np.full(len(self.usable), unusable, values.dtype)
        result[self.usable] = values
        return result

    def cells(self, name: str) -> pa.ChunkedArray:
        return self.source[name].take(self.index[self.usable])

    def encoded(self, name: str) -> np.ndarray:
        return self.examples.column(name).to_numpy()[self.usable]

    def split(self) -> np.ndarray:
        settings, labels = self.settings.split, self.labels
        made = pc.index_in(self.cells("split"), pa.array(SPLITS)).to_numpy().astype(np.int8)
        if (made == TRAIN).any():
            if self.encoder.target and self.encoder.target.kind == "regression":
                values = self.encoded("label")
                cuts = np.quantile(values, np.linspace(0, 1, min(10, len(values) // 20), False)[1:])
                labels = Labels(np.arange(len(values)), np.searchsorted(cuts, values))
            made = make_splits(made, self.clusters, labels, settings, self.times())
        elif not pc.all(pc.equal(self.source["split"], "test")).as_py():
            raise UserError("No training row is left. Check data.path and data.filter.")
        return self.spread(made, DROPPED)

    def times(self) -> np.ndarray | None:
        if self.settings.split.by != "time":
            return None
        column = self.cells("time")
        times = cells.to_times(column)
        if len(bad := np.flatnonzero(np.isnan(times))):
            raise UserError(
                f"data.split.by=time needs dates or numbers in data.columns.time, and row "
                f"{self.ids[bad[0]].as_py()} has {column[bad[0]].as_py()!r}."
            )
        return times

    def listing(self, splits: np.ndarray) -> pa.Table:
        names = pa.array(SPLITS).take(pa.array(splits).take(self.where).fill_null(DROPPED))
        source = self.source
        columns = {"row": source["row"], "split": names, "reason": self.reasons}
        return pa.table(
            columns | {k: source[k] for k in ("file", "group") if k in source.column_names}
        )

    def answers(self) -> np.ndarray | None:
        """A number for each example that is equal where the labels are."""
        target = self.encoder.target
        if target is None or target.kind == "regression":
            return self.encoded("label") if target else None
        marks = np.random.default_rng(0).integers(1 << 40, size=target.width)
        return np.bincount(self.labels.rows, marks[self.labels.classes], len(self.copies))

    def report(self, all_splits: np.ndarray) -> dict[str, Any]:
        splits, target, answers = all_splits[self.usable], self.encoder.target, self.answers()
        preprocessor = self.encoder.preprocessor
        counts = np.bincount(splits, minlength=len(SPLITS))
        counts[DROPPED] = len(self.source) - len(splits)
        content = (
            self.encoded("key"),
            splits,
            self.encoded("answer") if answers is None else answers,
        )
        given_test = pc.any(pc.equal(self.cells("split"), "test")).as_py()
        hashes = [xxhash.xxh3_128_hexdigest(part.tobytes()) for part in content]
        report: dict[str, Any] = {
            "fingerprint": digest(hashes, target and target.names),
            "rows": dict(zip(SPLITS, counts.tolist(), strict=True)),
            "target": target and target.kind,
            "labels": target.names if target else preprocessor.stats.get("labels", []),
            "fold_split": self.settings.split.folds and SPLITS[VALIDATION if given_test else TEST],
            "dropped": checks.dropped_rows(self.source, self.reasons),
            "warnings": list(preprocessor.stats["notes"]),
        }
        if not counts[TRAIN]:
            return report
        facts, warnings = checks.check_copies(self.ids, self.copies, answers, splits)
        for thing, ties in self.ties.items():
            warnings += checks.check_overlap(self.ids, ties, splits, f"share {thing} with")[1]
        if self.alike:
            warnings.append(
                f"{self.alike:,} images look too much alike to tell near-duplicates among them. If "
                "some show the same object, name it in data.columns.group."
            )
        if target and target.names:
            limit = self.settings.max_dropped
            facts["balance"], lacking = checks.check_classes(
                target.names, self.labels, splits, limit
            )
            warnings += lacking
        facts["details"], own = preprocessor.describe(
            Rows(self.examples, np.flatnonzero(all_splits == TRAIN))
        )
        return report | facts | {"warnings": report["warnings"] + warnings + own}
