"""Small agreements between a run's processes. With one process, each is a no-op.

They travel over gloo, on the host, so they never wait for a GPU's queue.
"""

import datetime
import os
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import joblib
import torch
import torch.distributed as dist

from .errors import UserError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def cores(shared: bool = True) -> int:
    """The CPU cores that this process may count on, while its neighbours work too or wait."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if shared else 1
    usable = joblib.cpu_count()  # which honours a container's CPU quota
    bound_to_own_cores = "SLURM_LOCALID" in os.environ and allowed * neighbours <= machine
    return max(1, usable if bound_to_own_cores else usable // neighbours)


@cache
def host_group() -> Any:
    # A rank may wait here while another prepares the data. A dead rank is noticed all the same,
    # because its connections close, and training/watchdog.py notices one that is stuck.
    return dist.new_group(backend="gloo", timeout=datetime.timedelta(days=30))


def all_sum(*values: float) -> list[float]:
    """Each value summed over the processes."""
    if world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, group=host_group())
    return tensor.tolist()


def gather(value: T) -> list[T]:
    """Every process's value on rank 0, and an empty list elsewhere."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if rank() == 0 else []
    dist.gather_object(value, values or None, group=host_group())
    return values


def scatter(function: Callable[[], list[T]]) -> T:
    """Calls `function` on rank 0 alone, and gives each process its item, or the UserError."""
    if world_size() == 1:
        return function()[0]
    items: list[Any] | None = None
    if rank() == 0:
        try:
            items = function()
        except UserError as error:
            items = [error] * world_size()
    mine: list[Any] = [None]
    dist.scatter_object_list(mine, items, group=host_group())
    if isinstance(mine[0], UserError):
        raise mine[0]
    return mine[0]


def on_rank_zero(function: Callable[[], T]) -> T:
    """Calls `function` on rank 0 alone, and gives all processes its result."""
    return scatter(lambda: [function()] * world_size())
