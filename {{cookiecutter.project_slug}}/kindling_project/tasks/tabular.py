"""Maps a table's numbers, categories and dates to a class, several labels or a number.

supervised.py has the loss and the metrics, and models/tabular.py has the model.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from ..engine import Columns, Rows, Stats, tables
from .supervised import Supervised


class TablePreprocessor(tables.TableColumns):
    """A number gets up to `bins` bins. A category needs `min_count` rows for its own embedding."""

    roles = ("label",)
    has_target = True  # The engine encodes the label, and adds it to each batch as "label".

    def __init__(
        self, categorical: list[str], bins: int, min_count: int, rows_per_bin: int = 0
    ) -> None:
        super().__init__(categorical)
        self.bins = bins
        self.rows_per_bin = rows_per_bin
        self.min_count = min_count

    def fit(self, train: Rows) -> Stats:
        centres, edges = [], []
        affordable = max(8, len(train) // self.rows_per_bin) if self.rows_per_bin else self.bins
        levels = np.linspace(0, 1, min(self.bins, affordable) // 2 + 1)
        for column in self.numbers(self.sample(train)).T:
            known = column[~np.isnan(column)]
            known = known if len(known) else np.zeros(1)
            centre = float(np.median(known))
            centred = (known - centre).astype(np.float32)
            # Half of the edges are quantiles of the distinct values. Otherwise a column that is
            # mostly zeros would get a single bin.
            of_all = np.quantile(centred, levels, method="nearest")
            of_distinct = np.quantile(np.unique(centred), levels, method="nearest")
            centres.append(centre)
            edges.append(np.unique([of_all, of_distinct]).tolist())

        # A rare category shares the embedding of its column's last code, which means "other".
        sizes = self.code_counts
        counts = np.bincount(self.codes(train).ravel(), minlength=sizes.sum())
        other_codes = np.repeat(sizes.cumsum() - 1, sizes)
        kept_codes = np.where(counts >= self.min_count, np.arange(len(counts)), other_codes)
        embeddings = np.unique(kept_codes, return_inverse=True)[1]
        return {"centres": centres, "edges": edges, "embeddings": embeddings.tolist()}

    @cached_property
    def fitted_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.stats["centres"]), np.array(self.stats["embeddings"], np.int64)

    def collate(self, rows: Rows) -> Columns:
        centres, embeddings = self.fitted_arrays
        # Centring comes first, since float32 would blur small differences between large values.
        numbers = (self.numbers(rows) - centres).astype(np.float32)
        categories = embeddings.take(self.codes(rows))
        return {"numbers": torch.from_numpy(numbers), "categories": torch.from_numpy(categories)}


class Tabular(Supervised):
    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        categories = max(self.stats["embeddings"], default=-1) + 1
        return model(outputs=self.target.width, edges=self.stats["edges"], categories=categories)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(batch["numbers"], batch["categories"])

    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """In training, an ensemble gives logits for each member, and each has its own loss."""
        if logits.ndim > (1 if self.target.kind == "regression" else 2):
            logits, labels = logits.flatten(0, 1), labels.repeat_interleave(logits.shape[1], 0)
        return super().compute_losses(logits, labels)

    def example(self, preprocessor: TablePreprocessor, rows: int, length: int) -> dict[str, Tensor]:
        """Makes up inputs, on which export.py traces and checks the model."""
        ranges = torch.tensor([edges[-1] - edges[0] for edges in self.stats["edges"]])
        numbers = torch.randn(rows, len(ranges)) * ranges
        numbers[0] = torch.nan
        embeddings = max(self.stats["embeddings"], default=0) + 1
        categories = torch.randint(embeddings, (rows, len(self.stats["categories"])))
        return {"numbers": numbers, "categories": categories}
