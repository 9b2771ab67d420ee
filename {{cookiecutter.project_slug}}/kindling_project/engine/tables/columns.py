"""Finds out which of a table's columns hold numbers, dates and categories, and encodes them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, listing, suggestion
from ..preprocessing.hooks import Description
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Columns, Rows, Stats
from ..sources import cells
from ..sources.arrays import find_arrays
from ..sources.base import FEATURE, Request
from ..sources.cells import Cells
from ..sources.names import column_key
from .dates import date_parts
from .leaks import find_leaks

MAX_CATEGORIES = 10_000
#: Statistics that need sorting are taken from about this many rows.
SAMPLE_ROWS = 200_000


class TableColumns(Preprocessor):
    """Takes every column as a feature, unless it has a role or is in `data.columns.ignore`.

    A subclass writes `fit` and `collate`, and reads the rows with `numbers` and `codes`.
    `categorical` names columns of numbers that are really names, such as postcodes.
    """

    layouts = (find_arrays,)
    encode_batch_size = 1 << 18

    def __init__(self, categorical: list[str]) -> None:
        self.categorical = [FEATURE + column_key(name) for name in categorical]

    def adjust_request(self, request: Request) -> Request:
        return replace(request, features=not request.for_trained_model)

    def numbers(self, rows: Rows) -> np.ndarray:
        """Returns float64 [rows, numbers], with NaN for missing. A date gives five numbers."""
        return rows.array("numbers")[:, :-1]

    def codes(self, rows: Rows) -> np.ndarray:
        """Returns [rows, categorical columns]. All columns share one range of codes.

        Each column has a code for each of its values, then one for "missing" and one for "other".
        """
        return rows.array("codes")[:, :-1]

    @property
    def code_counts(self) -> np.ndarray:
        """The number of codes that each categorical column has."""
        return np.array([len(values) + 2 for values in self.stats["categories"].values()], int)

    def sample(self, rows: Rows) -> Rows:
        """Returns at most about SAMPLE_ROWS of the rows, evenly spaced."""
        return Rows(rows.examples, rows.index[:: 1 + len(rows) // SAMPLE_ROWS])

    def survey(self, rows: pa.Table) -> Stats:
        features = [name for name in rows.column_names if name.startswith(FEATURE)]
        unknown = [name for name in self.categorical if name not in features]
        if unknown:
            name = unknown[0]
            hint = suggestion(_shown(name), map(_shown, features))
            raise UserError(
                f"preprocessor.categorical: there is no column {_shown(name)!r}. {hint}"
            )
        stats: Stats = {"numbers": [], "dates": [], "categories": {}}
        for name in features:
            tally = pc.value_counts(rows[name].filter(~cells.is_missing(rows[name])))
            values = tally.field("values")
            counts = tally.field("counts").to_numpy()
            numbers = counts[~np.isnan(cells.to_numbers(values))].sum()
            dates = counts[cells.to_dates(values).notna()].sum()
            if name not in self.categorical and cells.mostly(numbers, counts.sum()):
                stats["numbers"].append(name)
            elif name not in self.categorical and cells.mostly(dates, counts.sum()):
                stats["dates"].append(name)
            elif len(values):
                keys = cells.to_names(values).to_numpy(False)
                totals = pd.Series(counts).groupby(keys, sort=False).sum()
                stats["categories"][name] = sorted(totals.nlargest(MAX_CATEGORIES).index)
        used = [*stats["numbers"], *stats["dates"], *stats["categories"]]
        if not used:
            raise UserError("The table has no column to learn from, apart from the label.")
        return stats | {"inputs": used}

    def encode(self, rows: pa.Table) -> Columns:
        numbers = []
        reasons = np.full(len(rows), None)
        for name in self.stats["numbers"] + self.stats["dates"]:
            if name in self.stats["dates"]:
                kind, parts = "a date", date_parts(cells.to_dates(rows[name]))
            else:
                kind, parts = "a number", [cells.to_numbers(rows[name])]
            numbers += parts
            for row in np.flatnonzero(np.isnan(parts[0]) & ~cells.is_missing(rows[name])):
                reasons[row] = f"{_shown(name)} is not {kind}: {rows[name][row].as_py()!r}"
        codes, first_code = [], 0
        for name, values in self.stats["categories"].items():
            positions = pc.index_in(
                _category(rows[name]), pa.array([*values, None]), skip_nulls=False
            )
            codes.append(first_code + positions.fill_null(len(values) + 1).to_numpy())
            first_code += len(values) + 2
        # Both matrices end in a spare column, because Arrow's fixed-size lists cannot be empty.
        spare = np.zeros(len(rows), np.int32)
        return {
            "numbers": np.stack([*numbers, spare], axis=1, dtype=np.float64),
            "codes": np.stack([*codes, spare], axis=1, dtype=np.int32),
            "reason": reasons.tolist(),
        }

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        stats = self.stats
        names = [name for known in stats["categories"].values() for name in (*known, None, "other")]
        shown: list[dict[str, object]] = []
        for row, (numbers, codes) in enumerate(
            zip(self.numbers(rows), self.codes(rows), strict=True)
        ):
            values = [None if np.isnan(number) else number for number in numbers.tolist()]
            features = dict(zip(stats["numbers"], values, strict=False))
            features |= {name: str(source[name][row].as_py() or "") for name in stats["dates"]}
            features |= dict(zip(stats["categories"], (names[code] for code in codes), strict=True))
            shown.append({"features": {_shown(name): value for name, value in features.items()}})
        return shown

    def describe(self, train: Rows) -> Description:
        stats, rows = self.stats, self.sample(train)
        numbers = dict(zip(map(_shown, stats["numbers"]), self.numbers(rows).T, strict=False))
        codes = dict(zip(map(_shown, stats["categories"]), self.codes(rows).T, strict=True))
        leaks = []
        if stats["target"]["kind"] != "multi_label":
            leaks = find_leaks(numbers, codes, rows.array("label"))
        kinds = ("numbers", "dates", "categories")
        facts: dict[str, object] = {kind: list(map(_shown, stats[kind])) for kind in kinds}
        missing = {name: int(np.isnan(values).sum()) for name, values in numbers.items()}
        facts["missing_numbers"] = {name: count for name, count in missing.items() if count}
        facts["leaks"] = [leak["columns"] for leak in leaks]
        warnings = [str(leak["message"]) for leak in leaks]
        for name, values in stats["categories"].items():
            numeric = np.isfinite(cells.to_numbers(pa.array(values)))
            if numeric.sum() > max(10, len(values) / 2) and name not in self.categorical:
                words = listing(np.array(values)[~numeric], 3)
                warnings.append(f"{_shown(name)} is read as categories, since it holds {words}.")
            elif len(values) > max(50, min(MAX_CATEGORIES - 1, len(train) / 2)):
                warnings.append(f"{_shown(name)} differs in most rows, so it teaches little.")
        return facts, warnings


def _shown(name: str) -> str:
    return name.removeprefix(FEATURE)


def _category(column: Cells) -> Cells:
    return pc.if_else(cells.is_missing(column), None, cells.to_names(column))
