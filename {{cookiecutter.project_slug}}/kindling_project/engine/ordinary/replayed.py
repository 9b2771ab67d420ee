"""Shares out the batches of any iterable, such as a DataLoader of an IterableDataset.

Such data cannot be indexed, so every process reads each batch, and a resumed run reads and skips
the batches that are done. Data that gives each process other rows by itself is taken as it comes.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch.utils.data
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.data import extract_batch_size

from .. import ranks
from ..batches.batch import Batch, Shard, side_by_side
from ..batches.loader import open_loaders
from ..seeding import seed_globals, seed_of
from ..signals import blocked
from .planned import is_plain_loader, start_epoch
from .splitting import Layout, shard_batch

#: A batch, and its number of rows. That is None unless a DataLoader has collated it from rows.
Counted = tuple[Any, int | None]


class ReplayedLoader:
    """With `is_sharded`, each process's loader yields rows that the others' do not."""

    batch_sampler = None  # Lightning reads this of any loader that has a sampler.

    def __init__(self, loader: Any, layout: Layout, is_sharded: bool, **options: Any) -> None:
        self.layout = layout
        self.is_sharded = is_sharded
        self.counts_rows = is_plain_loader(loader) and loader.batch_size is not None
        if is_plain_loader(loader) and self.counts_rows:
            loader = _counting_rows(loader, options)
        elif isinstance(loader, torch.utils.data.DataLoader):
            vars(loader)["persistent_workers"] = False  # They would keep their random state.
        self.loader = loader
        self.num_workers = getattr(loader, "num_workers", 0)
        #: For how many seconds its consumer has waited for batches.
        self.waited = 0.0
        self.epoch = 0
        self._shards: dict[int, Shard] = {}
        self._iterator: Iterator[object] | None = None

    @property
    def sampler(self) -> "ReplayedLoader":
        """Lightning calls `set_epoch` on a loader's sampler."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        start_epoch(self.loader, self.layout.seed, 0)
        if isinstance(self.loader, CombinedLoader):
            iter(self.loader)  # Only then does it know its length.
        length = None if self.is_sharded else sized_len(self.loader)
        if length is None:
            raise TypeError("The number of batches is not known.")
        return length * self.layout.micro_batches

    def shard_at(self, index: int) -> Shard:
        """Returns a batch's shard. Lightning reads one batch ahead if there is no length."""
        return self._shards[index]

    def __iter__(self) -> Iterator[object]:
        epoch, first_step = self.layout.begin(self.epoch)
        index = first_step * self.layout.micro_batches
        asked = time.perf_counter()
        for batch in self._batches(epoch, first_step):
            self.waited += time.perf_counter() - asked
            self._shards[index] = batch.shard
            self._shards.pop(index - 2, None)
            index += 1
            yield batch.inputs if self.layout.plain_batches else batch
            asked = time.perf_counter()

    def read(self, epoch: int) -> Iterator[Counted]:
        """Yields the user's batches. Each is read with seeded generators, whatever ran before."""
        self.close()
        open_loaders.add(self)
        for part in getattr(self.loader, "flattened", [self.loader]):
            start_epoch(part, self.layout.seed, epoch)
        with blocked():
            iterator = self._iterator = iter(self.loader)
        for step in itertools.count():
            seed_globals(seed_of(self.layout.seed, epoch, step))
            batch: Any = next(iterator, None)
            if batch is None:
                return
            if isinstance(self.loader, CombinedLoader):
                batch = batch[0]  # It comes with its number and its loader's.
            yield batch if self.counts_rows else (batch, None)

    def close(self) -> None:
        combined = getattr(getattr(self._iterator, "_iterator", None), "iterators", [])
        for iterator in (self._iterator, *combined):
            if hasattr(iterator, "_shutdown_workers"):
                iterator._shutdown_workers()  # type: ignore[union-attr]
        self._iterator = None

    def _batches(self, epoch: int, first_step: int) -> Iterator[Batch]:
        batches = self.read(epoch)
        if self.is_sharded and self.layout.training:
            yield from itertools.islice(_as_shards(batches), first_step, None)
            return
        if self.is_sharded:
            batches = _from_all_ranks(batches)
        first_row = 0
        for step, (batch, count) in enumerate(batches):
            rows = count or _guess_rows(batch)
            shards = self.layout.shards(first_row, np.ones(rows), epoch, step)
            for shard in shards if step >= first_step else ():
                if count is None:  # Its first dimension may not be the rows, so it is not split.
                    shard.take_whole()
                yield Batch(batch, shard) if count is None else shard_batch(batch, shard)
            first_row += rows


def _counting_rows(loader: Any, options: dict[str, Any]) -> torch.utils.data.DataLoader:
    """Returns a copy of the loader that yields each batch with its number of rows."""
    options = options | {"persistent_workers": False}
    is_iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    return torch.utils.data.DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=None if is_iterable else loader.sampler,
        drop_last=loader.drop_last,
        collate_fn=partial(_collate_and_count, loader.collate_fn),
        **options,
    )


def _collate_and_count(collate: Callable[[list[object]], object], items: list[object]) -> Counted:
    return collate(items), len(items)


def _guess_rows(batch: Any) -> int:
    try:
        return extract_batch_size(batch)
    except MisconfigurationException:
        return 1


def _from_all_ranks(batches: Iterator[Counted]) -> Iterator[Counted]:
    """Yields every rank's batches on each rank."""
    while gathered := [each for each in ranks.all_gather(next(batches, None)) if each is not None]:
        yield from gathered


def _as_shards(batches: Iterator[Counted]) -> Iterator[Batch]:
    """Makes each rank's batch its shard of a global batch.

    A rank that runs out of batches repeats its last, with a weight of 0, until all have run out.
    """
    batch = None
    while True:
        rows = 0
        if counted := next(batches, None):
            batch = counted[0]
            rows = counted[1] or _guess_rows(batch)
        if not (shard := side_by_side(rows)):
            return
        yield Batch(batch, shard)
