"""A perceptron over embedded categories and piecewise-linear numbers.

Spreading each number over the bins between its training quantiles lets a small network fit the
steps and spikes that trees are good at (Gorishniy, Rubachev and Babenko, 2022).
"""

from itertools import pairwise

import torch
from torch import Tensor, nn


class TabularNetwork(nn.Module):
    """numbers [rows, N] with NaN for missing, and categories [rows, C], to [rows, outputs].

    `edges` holds each number's bin edges. Categories index one table of `categories` entries.
    """

    low: Tensor
    scale: Tensor
    column: Tensor

    def __init__(
        self,
        outputs: int,
        edges: list[list[float]],
        categories: int,
        width: int = 256,
        depth: int = 2,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        bins = [(n, low, high) for n, cuts in enumerate(edges) for low, high in pairwise(cuts)]
        column, low, high = torch.tensor(bins, dtype=torch.float64).reshape(-1, 3).T
        self.register_buffer("column", column.long(), persistent=False)
        self.register_buffer("low", low.float(), persistent=False)
        self.register_buffer("scale", (1 / (high - low)).float(), persistent=False)
        self.numbers = nn.Linear(len(bins) + len(edges), width) if edges else None
        self.categories = nn.Embedding(categories, width) if categories else None
        if self.categories is not None:
            nn.init.normal_(self.categories.weight, std=0.05)
        self.layers = nn.Sequential()
        for size in [width] * (depth - 1) + [outputs]:
            self.layers.append(
                nn.Sequential(nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, size))
            )

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        hidden: Tensor | int = 0
        if self.numbers is not None:
            # In place, as a wide table has many thousands of bins.
            filled = numbers.nan_to_num()[:, self.column].sub_(self.low).mul_(self.scale)
            filled = filled.clamp_(0, 1).sub_(0.5)
            hidden = self.numbers(torch.cat([filled, numbers.isnan().to(filled.dtype)], dim=1))
        if self.categories is not None:
            hidden = hidden + self.categories(categories).sum(1)
        return self.layers(hidden)
