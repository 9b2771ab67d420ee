"""The DataLoader, and its settings for this machine."""

import signal
import time
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from .. import ranks
from ..preprocessing.encoding import Encoder
from ..preprocessing.rows import Examples, Rows
from ..signals import STOP_SIGNALS
from .sampling import Shard


class Batches(Dataset):
    """Maps a Shard to its whole batch. The Shard travels along, for the loss's weight."""

    def __init__(self, examples: Examples, encoder: Encoder, training: bool) -> None:
        self.examples, self.encoder, self.training = examples, encoder, training

    def __getitem__(self, shard: Shard) -> tuple[Any, Shard]:
        rows = Rows(self.examples, shard.index, self.training, shard.seed, shard.place)
        return self.encoder.collate(rows), shard


class Loader(DataLoader):
    """Its workers outlive a stop signal sent to the whole job, so the step in hand can end."""

    #: The seconds that its consumer has waited for batches.
    waited = 0.0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._timed(self._start())

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        asked = time.perf_counter()
        for batch in batches:
            self.waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def _start(self) -> Iterator[Any]:
        if not hasattr(signal, "pthread_sigmask"):
            return super().__iter__()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # workers inherit this
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def close(self) -> None:
        """Must be called: at exit, Python would end the workers by SIGTERM, and wait for ever."""
        if self._iterator is not None:
            self._iterator._shutdown_workers()  # type: ignore[attr-defined]
            self._iterator = None


def make_loader(batches: Dataset, plan: Any, workers: int, pin_memory: bool) -> Loader:
    return Loader(
        batches,
        batch_size=None,
        sampler=plan,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin_memory,
        persistent_workers=workers > 0,
        prefetch_factor=4 if 0 < workers <= 2 else 2 if workers else None,
        worker_init_fn=_ignore_interrupts,
    )


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_interrupts(worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # for Windows, which has no signal masks


def choose_workers(batches: Batches, plan: Iterable[Shard], on_cpu: bool) -> int:
    """None where the model needs the cores, or a batch costs less to make than to hand over."""
    spare = ranks.cores() // 8 if on_cpu else ranks.cores() - 1
    if not spare or (shard := next(iter(plan), None)) is None:
        return 0
    batches[shard]  # the first also maps the files
    start = time.perf_counter()
    batches[shard]
    seconds = time.perf_counter() - start
    return 0 if seconds < 0.0005 else min(spare, 2 if seconds < 0.005 else 8)
