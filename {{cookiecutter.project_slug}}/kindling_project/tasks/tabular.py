"""A table's numbers, categories and dates to classes, several labels or a number.

Every column is a feature unless it has a role or is in `data.columns.ignore`.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from ..engine.errors import UserError, listing, suggestion
from ..engine.preprocessing.preprocessor import Preprocessor, Stats
from ..engine.preprocessing.rows import Rows
from ..engine.sources import cells
from ..engine.sources.arrays import find_arrays
from ..engine.sources.base import FEATURE, column_key
from ..engine.sources.cells import Cells
from ..engine.tables.leaks import find_leaks
from .supervised import Supervised

MAX_CATEGORIES = 10_000
SAMPLE = 200_000


class TablePreprocessor(Preprocessor):
    """A category gets its own embedding once training has `min_count` rows of it."""

    roles = ("label",)
    uses_features = has_target = True
    layouts = (find_arrays,)
    encode_batch_size = 1 << 18

    def __init__(self, categorical: list[str], bins: int, min_count: int) -> None:
        self.categorical = [FEATURE + column_key(name) for name in categorical]
        self.bins, self.min_count = bins, min_count

    def survey(self, rows: pa.Table) -> Stats:
        features = [name for name in rows.column_names if name.startswith(FEATURE)]
        for name in set(self.categorical) - set(features):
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
                totals = (
                    pd.Series(counts)
                    .groupby(cells.to_names(values).to_numpy(False), sort=False)
                    .sum()
                )
                stats["categories"][name] = sorted(totals.nlargest(MAX_CATEGORIES).index)
        used = [*stats["numbers"], *stats["dates"], *stats["categories"]]
        if not used:
            raise UserError("The table has no column to learn from, beside the label.")
        return stats | {"inputs": used}

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        """Both matrices end in a spare column, as Arrow's lists cannot be 0 wide."""
        numbers, reasons = [], np.full(len(rows), None)
        for name in self.stats["numbers"] + self.stats["dates"]:
            is_date = name in self.stats["dates"]
            parts = _date_parts(rows[name]) if is_date else [cells.to_numbers(rows[name])]
            numbers += parts
            for row in np.flatnonzero(np.isnan(parts[0]) & ~cells.is_missing(rows[name])):
                kind = "a date" if is_date else "a number"
                reasons[row] = f"{_shown(name)} is not {kind}: {rows[name][row].as_py()!r}"
        # All columns share one range of codes. Each has its values, then "missing", then "other".
        codes, start = [], 0
        for name, values in self.stats["categories"].items():
            found = pc.index_in(_category(rows[name]), pa.array([*values, None]), skip_nulls=False)
            codes.append(start + found.fill_null(len(values) + 1).to_numpy())
            start += len(values) + 2
        spare = np.zeros(len(rows), np.int32)
        return {
            "numbers": np.stack([*numbers, spare], axis=1, dtype=np.float64),
            "codes": np.stack([*codes, spare], axis=1, dtype=np.int32),
            "reason": reasons.tolist(),
        }

    def fit(self, train: Rows) -> Stats:
        centres, edges = [], []
        for column in _sample(train).array("numbers")[:, :-1].T:
            known = column[~np.isnan(column)] if not np.isnan(column).all() else np.zeros(1)
            centres.append(float(np.median(known)))
            known = (known - centres[-1]).astype(np.float32)
            # Quantiles of the distinct values too, or a column of mostly zeros would get one bin.
            levels = np.linspace(0, 1, self.bins // 2 + 1)
            cuts = [np.quantile(v, levels, method="nearest") for v in (known, np.unique(known))]
            edges.append(np.unique(cuts).tolist())
        sizes = np.array([len(values) + 2 for values in self.stats["categories"].values()], int)
        counts = np.bincount(train.array("codes")[:, :-1].ravel(), minlength=sizes.sum())
        others = np.repeat(sizes.cumsum() - 1, sizes)
        kept = np.where(counts >= self.min_count, np.arange(len(counts)), others)
        embeddings = np.unique(kept, return_inverse=True)[1]
        return {"centres": centres, "edges": edges, "embeddings": embeddings.tolist()}

    @cached_property
    def _fitted(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.stats["centres"]), np.array(self.stats["embeddings"], np.int64)

    def collate(self, rows: Rows) -> dict[str, Any]:
        centres, embeddings = self._fitted
        # Centred before the cast: float32 would blur a large value's small differences.
        numbers = (rows.array("numbers")[:, :-1] - centres).astype(np.float32)
        categories = embeddings.take(rows.array("codes")[:, :-1])
        return {"numbers": torch.from_numpy(numbers), "categories": torch.from_numpy(categories)}

    def describe(self, train: Rows) -> tuple[dict[str, Any], list[str]]:
        stats, rows = self.stats, _sample(train)
        names = list(map(_shown, stats["numbers"]))
        numbers = dict(zip(names, rows.array("numbers").T, strict=False))
        codes = dict(zip(map(_shown, stats["categories"]), rows.array("codes").T, strict=False))
        leaks = []
        if stats["target"]["kind"] != "multi_label":
            leaks = find_leaks(numbers, codes, rows.array("label"))
        facts: dict[str, Any] = {
            kind: list(map(_shown, stats[kind])) for kind in ("numbers", "dates", "categories")
        }
        missing = {name: int(np.isnan(values).sum()) for name, values in numbers.items()}
        facts |= {"missing_numbers": {name: count for name, count in missing.items() if count}}
        warnings = [str(leak["message"]) for leak in leaks]
        for name, values in stats["categories"].items():
            numeric = np.isfinite(cells.to_numbers(pa.array(values)))
            if numeric.sum() > max(10, len(values) / 2) and name not in self.categorical:
                words = listing(np.array(values)[~numeric], 3)
                warnings.append(f"{_shown(name)} is read as categories, since it holds {words}.")
            elif len(values) > max(50, min(MAX_CATEGORIES - 1, len(train) / 2)):
                warnings.append(f"{_shown(name)} differs in most rows, so it teaches little.")
        return facts | {"leaks": [leak["columns"] for leak in leaks]}, warnings


def _shown(name: str) -> str:
    return name.removeprefix(FEATURE)


def _sample(rows: Rows) -> Rows:
    return Rows(rows.examples, rows.index[:: 1 + len(rows) // SAMPLE])


def _category(column: Cells) -> Cells:
    return pc.if_else(cells.is_missing(column), None, cells.to_names(column))


def _date_parts(column: Cells) -> list[np.ndarray]:
    dates = cells.to_dates(column)
    days = (dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    return [
        np.asarray(part, float)
        for part in (days, dates.month, dates.day, dates.day_of_week, dates.hour)
    ]


class Tabular(Supervised):
    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        categories = max(self.stats["embeddings"], default=-1) + 1
        return model(outputs=self.target.width, edges=self.stats["edges"], categories=categories)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(batch["numbers"], batch["categories"])

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Tensor]:
        edges, embeddings = self.stats["edges"], self.stats["embeddings"]
        numbers = torch.randn(rows, len(edges)) * torch.tensor([own[-1] - own[0] for own in edges])
        numbers[0] = torch.nan
        shape = rows, len(self.stats["categories"])
        return {
            "numbers": numbers,
            "categories": torch.randint(max(embeddings, default=0) + 1, shape),
        }
