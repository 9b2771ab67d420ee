"""torch's DataLoader, made safe for stop signals, and the number of workers for this machine."""

import atexit
import itertools
import math
import signal
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol, cast

import torch.utils.data

from .. import ranks
from ..signals import blocked
from .batch import Batch, Shard
from .dataset import BatchDataset
from .stream import StreamShard, weigh_among_ranks

#: Each worker holds batches in shared memory, so `auto` chooses no more than these.
MAX_WORKERS = 16


class Closable(Protocol):
    def close(self) -> None: ...


open_loaders: "weakref.WeakSet[Closable]" = weakref.WeakSet()


class DataLoader(torch.utils.data.DataLoader):
    """torch's DataLoader, with workers that outlive a stop signal which is sent to the whole job.

    The current step can then finish, and be saved. The loader yields each batch as a `Batch`, which
    carries its shard. With `plain_batches`, it yields just what `collate` returned.
    """

    def __init__(
        self, dataset: torch.utils.data.Dataset, plain_batches: bool = False, **options: Any
    ) -> None:
        if 0 < options.get("num_workers", 0) <= 2:
            options.setdefault("prefetch_factor", 4)
        options["worker_init_fn"] = partial(_start_worker, options.get("worker_init_fn"))
        super().__init__(dataset, **options)
        self.plain_batches = plain_batches
        #: The shard of the batch that it yielded last.
        self.latest_shard: Shard
        #: For how many seconds its consumer has waited for batches.
        self.waited = 0.0

    def __iter__(self) -> Iterator[object]:  # type: ignore[override]
        open_loaders.add(self)
        with blocked():
            return self._timed(super().__iter__())

    def shard_at(self, index: int) -> Shard:
        """Returns the shard of the batch that is being trained on, which is the latest."""
        return self.latest_shard

    def _timed(self, batches: Iterator[Batch]) -> Iterator[object]:
        asked = time.perf_counter()
        for batch in _weighed(batches):
            self.waited += time.perf_counter() - asked
            self.latest_shard = batch.shard
            yield batch.inputs if self.plain_batches else batch
            asked = time.perf_counter()

    def close(self) -> None:
        if self._iterator is not None:
            self._iterator._shutdown_workers()  # type: ignore[attr-defined]
            self._iterator = None


def _weighed(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Holds back a stream's micro-batches until a whole step's have come, and weighs them."""
    for batch in batches:
        step = [batch]
        if isinstance(batch.shard, StreamShard):
            step += itertools.islice(batches, batch.shard.parts // ranks.world_size() - 1)
            weigh_among_ranks([cast(StreamShard, each.shard) for each in step])
        yield from step


@atexit.register
def close_loaders() -> None:
    """Ends all persistent workers. At exit, Python would send them SIGTERM, and wait for ever."""
    for loader in list(open_loaders):
        loader.close()


def _start_worker(users_function: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # This is for Windows, which has no signal masks.
    if users_function:
        users_function(worker)


def choose_workers(batches: BatchDataset, plan: Iterable[Shard], on_cpu: bool) -> int:
    """Returns a number of workers.

    It is 0 if the model needs the cores, or if a batch is quicker to make than to send.
    """
    spare_cores = ranks.cores() // 8 if on_cpu else ranks.cores() - 1
    if not spare_cores:
        return 0
    shard = next(iter(plan), None)
    if shard is None:
        return 0
    batches[shard]  # The first batch also maps the files, so it is not timed.
    start = time.perf_counter()
    batches[shard]
    seconds = time.perf_counter() - start
    if seconds < 0.0005:
        return 0
    # These would keep up with the quickest steps that a GPU takes.
    return min(spare_cores, MAX_WORKERS, max(2, math.ceil(seconds / 0.003)))
