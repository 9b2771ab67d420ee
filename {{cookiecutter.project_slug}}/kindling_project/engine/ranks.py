"""Collectives for small values. With a single process, they need no communication.

They use gloo on the CPU, so they never wait for the work that is queued on a GPU.
"""

import datetime
import os
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import joblib
import torch
import torch.distributed as dist

from .errors import UserError


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def cores(shared: bool = True) -> int:
    """Returns the number of CPU cores that this process can use.

    With `shared`, the cores are divided among this node's ranks. Pass False while the others wait.
    """
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if shared else 1
    usable = joblib.cpu_count()  # Unlike os.cpu_count, this honours a container's CPU quota.
    bound_to_own_cores = "SLURM_LOCALID" in os.environ and allowed * local_ranks <= machine
    return max(1, usable if bound_to_own_cores else usable // local_ranks)


@cache
def host_group() -> "dist.ProcessGroup":
    return new_host_group()


def new_host_group() -> "dist.ProcessGroup":
    # The timeout is long, since a rank may wait here while another prepares the data. A dead rank
    # is still noticed, because its connections close. training/watchdog.py notices a stuck one.
    group = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=30))
    return cast("dist.ProcessGroup", group)


def all_sum(*values: float) -> list[float]:
    """Returns each value summed over all processes."""
    if world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, group=host_group())
    return tensor.tolist()


def gather[T](value: T) -> list[T]:
    """Returns every process's value on rank 0, and an empty list on the other ranks."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if rank() == 0 else []
    dist.gather_object(value, values or None, group=host_group())
    return values


def all_gather[T](value: T) -> list[T]:
    """Returns every process's value on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=host_group())
    return values


def scatter[T](function: Callable[[], list[T]]) -> T:
    """Calls `function` on rank 0 alone, and gives each rank its item of the result.

    If the function raises a UserError, every rank raises it.
    """
    if world_size() == 1:
        return function()[0]
    items: list[Any] | None = None
    if rank() == 0:
        try:
            items = function()
        except UserError as error:
            items = [error] * world_size()
    received: list[Any] = [None]
    dist.scatter_object_list(received, items, group=host_group())
    if isinstance(received[0], UserError):
        raise received[0]
    return received[0]


def on_rank_zero[T](function: Callable[[], T]) -> T:
    """Calls `function` on rank 0 alone, and gives all processes its result."""
    return scatter(lambda: [function()] * world_size())
