"""Assembles a global batch from all processes' shards, so that a loss can compare its rows."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..batches.batch import Shard


def gather_rows(tensor: Tensor, shard: Shard) -> Tensor:
    """Returns the rows of all shards, in the order of the global batch."""
    if shard.parts == 1 or shard.is_whole:
        return tensor[: len(shard.batch)]  # A batch's only row has been doubled.
    if not shard.is_filler and len(tensor) != len(shard.place):
        raise ValueError("gather_batch needs tensors that have an item for each row.")
    # A doubled row counts once, and a filler's not at all. Each rank still joins the backward pass.
    places, firsts = np.unique([] if shard.is_filler else shard.place, return_index=True)
    own = tensor[torch.as_tensor(firsts, dtype=torch.long)]
    own = own.to(torch.uint8) if tensor.dtype == torch.bool else own
    index = torch.as_tensor(places, dtype=torch.long, device=tensor.device)
    sparse = own.new_zeros(len(shard.batch), *own.shape[1:]).index_copy(0, index, own)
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
