"""Networks over embedded categories and piecewise-linear encodings of numbers.

Each number is spread over the bins between its training quantiles. That lets a small network fit
the steps and spikes that trees are good at (Gorishniy, Rubachev and Babenko, 2022).
"""

from itertools import pairwise

import torch
from torch import Tensor, nn


class TabularNetwork(nn.Module):
    """A multilayer perceptron. It maps `numbers` [rows, N] and `categories` [rows, C] to outputs.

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


class TabularEnsemble(nn.Module):
    """Several small networks that share most weights, as in TabM (Gorishniy et al., 2025).

    It takes what TabularNetwork does. In training it gives [rows, members, outputs], so that each
    member learns by itself, and otherwise their mean.

    Each number gets a short embedding that is linear between its bin edges. The embedding is a
    cumulative sum of steps, so neighbouring values share what they learn.
    """

    #: The edges of all numeric columns, as [columns, most edges], padded with infinity.
    edges: Tensor

    def __init__(
        self,
        outputs: int,
        edges: list[list[float]],
        categories: int,
        members: int = 8,
        width: int = 96,
        depth: int = 2,
        embedding: int = 8,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        most = max([2, *map(len, edges)])
        padded = [own + [torch.inf] * (most - len(own)) for own in edges]
        self.register_buffer("edges", torch.tensor(padded).view(-1, most), persistent=False)
        self.steps = nn.Parameter(torch.zeros(len(edges), most - 1, embedding))
        self.slopes = nn.Parameter(torch.randn(len(edges), 1, embedding))
        self.missing = nn.Parameter(torch.zeros(len(edges), embedding))
        self.numbers = nn.Linear(embedding * len(edges), width) if edges else None
        self.categories = nn.Embedding(categories, width) if categories else None
        if self.categories is not None:
            nn.init.normal_(self.categories.weight, std=0.08)

        # The members differ in how they flip and shift the first layer, and in their heads.
        self.signs = nn.Parameter(torch.randn(members, width).sign())
        self.shifts = nn.Parameter(0.3 * torch.randn(members, width))
        self.layers = nn.Sequential()
        for _ in range(depth - 1):
            self.layers.append(nn.Sequential(nn.ReLU(), nn.Linear(width, width)))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(members * width, outputs)

    def embed(self, numbers: Tensor) -> Tensor:
        """Returns [rows, N, embedding]. Each number lies between the embeddings of two edges."""
        bins = (self.edges.isfinite().sum(1) - 1).clamp(min=1)
        columns = torch.arange(bins.shape[0], device=bins.device)
        values = numbers.nan_to_num()
        places = ((values[..., None] >= self.edges).sum(2) - 1).clamp(min=0).minimum(bins - 1)
        low, high = self.edges[columns, places], self.edges[columns, places + 1]
        fractions = ((values - low) / (high - low)).clamp(0, 1)[..., None]

        # With rows enough for many bins, steps must learn fast, or a spike at a rare value is
        # missed. With few rows, fast steps would fit the noise.
        speed = max(2, self.steps.shape[1] / 8)
        sizes = bins[:, None, None]
        steps = self.steps * (speed / sizes.sqrt()) + self.slopes / sizes
        # The sums run outwards from the middle edge, whose embedding is 0.
        is_upper = torch.arange(steps.shape[1], device=bins.device)[:, None] >= sizes // 2
        upwards = (steps * is_upper).cumsum(1)
        downwards = (steps * ~is_upper).flip(1).cumsum(1).flip(1)
        pad = nn.functional.pad
        at_edges = (pad(upwards, (0, 0, 1, 0)) - pad(downwards, (0, 0, 0, 1))).flatten(0, 1)
        places = places + columns * self.edges.shape[1]
        below, above = (nn.functional.embedding(each, at_edges) for each in (places, places + 1))
        embedded = torch.lerp(below, above, fractions)
        # A missing number starts out as the middle one, and must get away from it quickly.
        return torch.where(numbers.isnan()[..., None], 32 * self.missing, embedded)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        inputs = []
        if self.numbers is not None:
            inputs.append(self.numbers(self.embed(numbers).flatten(1)))
        if self.categories is not None:
            inputs.append(self.categories(categories).sum(1) / 4)  # They overfit first.
        shared = self.dropout(torch.stack(inputs).sum(0))
        hidden = self.layers(shared[:, None] * self.signs + self.shifts).relu()
        if not self.training:
            return self.head(hidden.flatten(1) / len(self.signs))
        heads = self.head.weight.unflatten(1, self.signs.shape)
        return torch.einsum("rmw,omw->rmo", hidden, heads) + self.head.bias
