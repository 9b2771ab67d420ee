"""Splits the usable examples by their labels, duplicates, groups and times."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError
from ..preprocessing.encoding import Encoder
from ..preprocessing.rows import Examples, Rows
from ..settings import DataSettings
from ..sources import cells
from ..sources.base import Request, add_reason
from . import duplicates, inheriting
from .earlier import Ancestors, OwnSplits
from .faults import check_dropped
from .identities import Identities
from .splits import DROPPED, SPLITS, STRADDLES, TRAIN, Labels, make_splits, split_groups_by_time


def class_labels(examples: Examples) -> Labels:
    """Returns the classes to stratify by and to balance over. Regression has none."""
    if "stratum" in examples:
        return Labels(np.arange(len(examples)), examples.column("stratum").to_numpy())
    if "label" not in examples or pa.types.is_floating(examples.column("label").type):
        return Labels(np.zeros(0, int), np.zeros(0, int))
    column = examples.column("label")
    if pa.types.is_integer(column.type):
        return Labels(np.arange(len(examples)), column.to_numpy())
    return Labels(pc.list_parent_indices(column).to_numpy(), pc.list_flatten(column).to_numpy())


class Splitter:
    """Gathers what decides the splits, and makes them.

    `labels`, `ids`, `copies`, `ties` and `clusters` cover only the usable examples.
    """

    def __init__(
        self,
        source: pa.Table,
        examples: Examples,
        encoder: Encoder,
        settings: DataSettings,
        request: Request,
    ) -> None:
        self.source = source
        self.examples = examples
        self.encoder = encoder
        self.settings = settings
        self.request = request
        #: Each example's row in `source`.
        self.index = examples.column("index").to_numpy()
        example_of_row = np.full(len(source), -1)
        example_of_row[self.index] = np.arange(len(self.index))
        #: Each source row's example, or null if the row could not be read.
        self.example_of_row = pa.array(example_of_row, mask=example_of_row < 0)
        encoding_reasons = examples.column("reason").take(self.example_of_row)
        self.reasons = pc.coalesce(source["reason"], encoding_reasons)
        check_dropped(source, self.reasons, settings)
        self.usable = examples.usable
        self.labels = class_labels(examples).within(self.usable)
        self.ids = self.cells("row")
        #: A number for each example, which its duplicates have too.
        self.copies = duplicates.number(self.encoded("key"))
        usable_rows = Rows(examples, self.usable.nonzero()[0])
        #: Other numbers that tie rows together. Each is named after what such rows share.
        self.ties, self.warnings = encoder.preprocessor.ties(usable_rows)
        if "copies" in self.ties:
            self.copies = duplicates.join([self.copies, self.ties.pop("copies")])
        if "group" in source.column_names:
            groups = cells.to_names(self.cells("group")).to_numpy(False)
            self.ties["a group"] = duplicates.number(groups)
        #: Warnings about the rows of the runs that this one starts from.
        self.inheritance: list[str] = []
        alone = np.arange(len(self.copies))
        #: Examples that have the same number here must stay in one split.
        self.clusters = self.copies if settings.split.duplicates_together else alone
        if self.ties:
            self.clusters = duplicates.join([self.clusters, *self.ties.values()])

    def spread(self, values: np.ndarray, unusable: int) -> np.ndarray:
        """Expands the usable examples' values to all examples. The others get `unusable`."""
        result = np.full(len(self.usable), unusable, values.dtype)
        result[self.usable] = values
        return result

    def cells(self, name: str) -> pa.ChunkedArray:
        """Returns a column of the source, for the usable examples."""
        return self.source[name].take(self.index[self.usable])

    def encoded(self, name: str) -> np.ndarray:
        """Returns an encoded column, for the usable examples."""
        return self.examples.column(name).to_numpy()[self.usable]

    def split(self, earlier: OwnSplits | Ancestors | None, identities: Identities) -> np.ndarray:
        """Returns each example's split, and adds a reason to the rows that it leaves out."""
        splits = None
        if isinstance(earlier, OwnSplits):
            splits = earlier.read(len(self.source), self.index[self.usable])
            self.inheritance = earlier.warnings
        if splits is None:
            ancestors = earlier if isinstance(earlier, Ancestors) else None
            splits = self._make_splits(ancestors, identities)
        left_out = np.zeros(len(self.source), bool)
        left_out[self.index[self.usable][splits == DROPPED]] = True
        reason = STRADDLES if self._cuts_groups_by_time else inheriting.REASON
        self.reasons = add_reason(self.reasons, left_out, reason)
        return self.spread(splits, DROPPED)

    def _make_splits(self, ancestors: Ancestors | None, identities: Identities) -> np.ndarray:
        settings = self.settings.split
        labels = self.labels
        given = pc.index_in(self.cells("split"), pa.array(SPLITS)).to_numpy().astype(np.int8)
        if not (given == TRAIN).any():
            if not pc.all(pc.equal(self.source["split"], "test")).as_py():
                raise UserError("No training row is left. Check data.path and data.filter.")
            return given
        if self.encoder.target and self.encoder.target.kind == "regression":
            # A regression target is stratified by up to ten quantile bins.
            values = self.encoded("label")
            cuts = np.quantile(values, np.linspace(0, 1, min(10, len(values) // 20), False)[1:])
            labels = Labels(np.arange(len(values)), np.searchsorted(cuts, values))
        if self._cuts_groups_by_time:
            if ancestors or self.request.needs_all_rows:
                raise UserError(
                    "data.columns.group and data.split.by=time cannot be used together with "
                    "init_from or in forecasting. To forecast several series, set "
                    "data.columns.series."
                )
            return split_groups_by_time(given, self.ties["a group"], settings, self.times())
        if ancestors is None:
            return make_splits(given, self.clusters, labels, settings, self.times())

        history = ancestors.lineage.find(identities, self.index[self.usable])
        if settings.folds and not ancestors.same_fold and history.trained.any():
            raise UserError(
                "Folds would score rows that the run of init_from trained on. Start each fold "
                "from the same fold of that run, or leave out data.split.folds."
            )
        splits, warnings = inheriting.inherit_splits(
            given, self.clusters, labels, settings, self.times(), history
        )
        self.inheritance = warnings + inheriting.doubts(splits, history, ancestors.lineage)
        return splits

    @property
    def _cuts_groups_by_time(self) -> bool:
        return self.settings.split.by == "time" and "a group" in self.ties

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
        is_date = cells.to_dates(column).notna()
        if is_date.any() and not is_date.all() and not self.request.needs_all_rows:
            date = column[int(is_date.argmax())].as_py()
            number = column[int(is_date.argmin())].as_py()
            raise UserError(
                f"data.columns.time holds both dates and numbers, such as {date!r} and {number!r}, "
                "so their order is not known. Save them all as dates."
            )
        return times

    def listing(self, splits: np.ndarray) -> pa.Table:
        """Returns the table that becomes splits.csv. It has every row of the source."""
        row_splits = pa.array(splits).take(self.example_of_row).fill_null(DROPPED)
        names = pa.array(SPLITS).take(row_splits)
        columns = {"row": self.source["row"], "split": names, "reason": self.reasons}
        optional = [name for name in ("file", "group") if name in self.source.column_names]
        return pa.table(columns | {name: self.source[name] for name in optional})

    def answers(self) -> np.ndarray | None:
        """Returns a number for each usable example. Equal labels give equal numbers."""
        target = self.encoder.target
        if target is None:
            return None
        if target.kind == "regression":
            return self.encoded("label")
        # Each class gets a random code, so the sum of a row's codes identifies its set of classes.
        codes = np.random.default_rng(0).integers(1 << 40, size=target.width)
        return np.bincount(self.labels.rows, codes[self.labels.classes], len(self.copies))
