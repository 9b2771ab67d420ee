"""Assembles a global batch from all processes' shards, so that a loss can compare its rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .. import ranks
from ..batches.batch import Shard
from ..batches.dataset import BatchDataset

Tensors = dict[str, Tensor]


def gather_rows(tensor: Tensor, shard: Shard) -> Tensor:
    """Returns the rows of all shards, in the order of the global batch."""
    if shard.parts == 1 or shard.is_whole:
        return tensor[: len(shard.batch)]  # A batch's only row has been doubled.
    if not shard.is_filler and len(tensor) != len(shard.place):
        raise ValueError("gather_batch needs tensors that have an item for each row.")
    places, firsts = _distinct_places(shard)
    own = tensor[firsts]  # A filler has no rows, and still joins the backward pass.
    own = own.to(torch.uint8) if tensor.dtype == torch.bool else own
    sparse = own.new_zeros(len(shard.batch), *own.shape[1:])
    sparse = sparse.index_copy(0, places.to(tensor.device), own)
    return _SumOverRanks.apply(sparse).to(tensor.dtype)


def own_rows(tensor: Tensor, shard: Shard, count: int) -> Tensor:
    """Returns a shard's rows of a tensor over the global batch. It has loaded `count` rows."""
    if shard.is_whole:
        return tensor
    places = np.zeros(count, int) if shard.is_filler else shard.place
    return tensor[torch.as_tensor(places)]


class _SumOverRanks(torch.autograd.Function):
    """Each rank's loss depends on every rank's rows, so the gradients are summed too."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return _summed(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _summed(gradient)


def _summed(tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class CachedRows:
    """Gives each micro-batch the tensors of the whole global batch, by gradient caching.

    The first micro-batch computes all rows without gradients. Each micro-batch then puts its own
    rows in their places, so their gradients add up to the whole batch's (Gao et al., 2021).
    """

    def __init__(self, batches: BatchDataset) -> None:
        self.batches = batches
        self.tensors: Tensors = {}

    def gather(
        self, compute: Callable[[Any], Tensors], inputs: object, shard: Shard, device: torch.device
    ) -> Tensors:
        if shard.part < ranks.world_size():
            self._compute_all(compute, shard, device)
        places, firsts = _distinct_places(shard)
        # The engine will scale the loss by the shard's weight, and average it over all shards.
        factor = shard.parts / shard.weight if shard.weight else 0.0
        result = {}
        for name, tensor in compute(inputs).items():
            own = tensor[firsts]
            if own.requires_grad:
                own = own.detach() + factor * (own - own.detach())
            result[name] = self.tensors[name].index_copy(0, places.to(device), own)
        return result

    @torch.no_grad()
    def _compute_all(
        self, compute: Callable[[Any], Tensors], shard: Shard, device: torch.device
    ) -> None:
        rows = len(shard.batch)
        self.tensors = {}
        # Autocast would keep the weights that it casts here, which have no gradients.
        with torch.autocast(
            device.type,
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
            cache_enabled=False,
        ):
            for part in range(shard.part, shard.parts, ranks.world_size()):
                other = Shard(shard.batch, np.ones(rows), shard.seed, part, shard.parts)
                places, firsts = _distinct_places(other)
                for name, tensor in compute(self.batches[other].to(device).inputs).items():
                    whole = self.tensors.setdefault(name, tensor.new_zeros(rows, *tensor.shape[1:]))
                    whole[places] = tensor[firsts]
        if ranks.world_size() > 1:
            self.tensors = {name: _summed(tensor) for name, tensor in self.tensors.items()}


def _distinct_places(shard: Shard) -> tuple[Tensor, Tensor]:
    """Returns a shard's places in the global batch, and the number of its row for each.

    A doubled row counts once, and a filler's not at all.
    """
    places, firsts = np.unique([] if shard.is_filler else shard.place, return_index=True)
    return torch.as_tensor(places, dtype=torch.long), torch.as_tensor(firsts, dtype=torch.long)
