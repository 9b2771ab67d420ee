"""A multilayer perceptron over embedded categories and piecewise-linear encodings of numbers.

Each number is spread over the bins between its training quantiles. That lets a small network fit
the steps and spikes that trees are good at (Gorishniy, Rubachev and Babenko, 2022).
"""

from itertools import pairwise

import torch
from torch import Tensor, nn


class TabularNetwork(nn.Module):
    """Maps `numbers` [rows, N] and `categories` [rows, C] to [rows, outputs].

    A missing number is NaN, and `edges` holds the bin edges of each of the N numeric columns. All C
    categorical columns index one embedding table, which has `categories` entries.
    """

    #: For each bin, these hold its numeric column, its lower edge, and 1 / its width.
    column: Tensor
    low: Tensor
    scale: Tensor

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
        bins = [
            (column, low, high)
            for column, column_edges in enumerate(edges)
            for low, high in pairwise(column_edges)
        ]
        column, low, high = torch.tensor(bins, dtype=torch.float64).reshape(-1, 3).T
        self.register_buffer("column", column.long(), persistent=False)
        self.register_buffer("low", low.float(), persistent=False)
        self.register_buffer("scale", (1 / (high - low)).float(), persistent=False)

        # The numbers give one input for each bin, and one for each column to flag a missing value.
        self.numbers = nn.Linear(len(bins) + len(edges), width) if edges else None
        self.categories = nn.Embedding(categories, width) if categories else None
        if self.categories is not None:
            nn.init.normal_(self.categories.weight, std=0.05)

        self.layers = nn.Sequential()
        for size in [width] * (depth - 1) + [outputs]:
            block = nn.Sequential(nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, size))
            self.layers.append(block)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        hidden: Tensor | int = 0
        if self.numbers is not None:
            # A bin's input rises from -0.5 at its lower edge to 0.5 at its upper edge. The steps
            # work in place, because a wide table has many thousands of bins.
            bins = numbers.nan_to_num()[:, self.column]
            bins.sub_(self.low).mul_(self.scale)
            bins.clamp_(0, 1).sub_(0.5)
            is_missing = numbers.isnan().to(bins.dtype)
            hidden = self.numbers(torch.cat([bins, is_missing], dim=1))
        if self.categories is not None:
            hidden = hidden + self.categories(categories).sum(1)
        return self.layers(hidden)
