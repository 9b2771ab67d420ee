"""Spreads a model's weights over the ranks for testing and predicting.

FSDP needs all ranks to run the same blocks in the same order. Here they may do anything: generate
texts of different lengths, or nothing at all. A rank that needs a weight asks the others for it.
A rank that has finished keeps answering, in `wait_for_others`, until all have finished.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import ranks
from .deferred import Source, defer, source_of

NOTHING = -1


def own_rows(source: Source, count: int, part: int, parts: int) -> Tensor:
    """Returns one part of a tensor that has `count` rows, as `torch.chunk` and FSDP cut it."""
    size = math.ceil(count / parts)
    return source[min(count, part * size) : min(count, (part + 1) * size)]


class _Exchange:
    def __init__(self) -> None:
        self.shards: list[Tensor] = []

    def add(self, parameter: nn.Parameter, source: Source, device: torch.device) -> None:
        count, parts = len(parameter), ranks.world_size()
        rows = own_rows(source, count, ranks.rank(), parts)
        shard = torch.zeros(math.ceil(count / parts), *parameter.shape[1:], device=device)
        shard[: len(rows)] = rows
        # With no elements, moving the model to a device costs no memory.
        defer(parameter, _Spread(self, len(self.shards), count), shape=(0,))
        self.shards.append(shard)

    def ask(self, number: int) -> tuple[Tensor | None, bool]:
        """Returns a whole weight, and whether any rank has asked for one."""
        wishes = torch.empty(ranks.world_size(), dtype=torch.int64)
        dist.all_gather(list(wishes.split(1)), torch.tensor([number]), group=ranks.host_group())
        result, wanted = None, sorted(set(wishes.tolist()) - {NOTHING})
        for each in wanted:
            shard = self.shards[each]
            gathered = shard.new_empty(len(shard) * ranks.world_size(), *shard.shape[1:])
            dist.all_gather_into_tensor(gathered, shard)
            result = gathered if each == number else result
        return result, bool(wanted)


class _Spread:
    def __init__(self, exchange: _Exchange, number: int, rows: int) -> None:
        self.exchange = exchange
        self.number = number
        self.rows = rows

    def __getitem__(self, rows: slice) -> Tensor:
        gathered, _ = self.exchange.ask(self.number)
        assert gathered is not None
        return gathered[: self.rows][rows]


def spread(module: nn.Module, device: torch.device) -> None:
    """Gives each rank its rows of the deferred weights. All ranks call it."""
    exchange = _Exchange()
    # Autocast would keep a half-precision copy of each weight that needs a gradient.
    module.requires_grad_(False)
    for parameter in module.parameters():
        if (source := source_of(parameter)) is not None:
            exchange.add(parameter, source, device)
    vars(module)["_exchange"] = exchange


def wait_for_others(module: nn.Module) -> None:
    """Call this on all ranks between running a model that may be spread and any collective."""
    exchange = vars(module).get("_exchange")
    while exchange and exchange.ask(NOTHING)[1]:
        pass
