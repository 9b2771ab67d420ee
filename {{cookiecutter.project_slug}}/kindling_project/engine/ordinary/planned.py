"""Puts the batch plan under a DataLoader of a map-style Dataset.

The loader's own sampler draws each epoch's batches, from the seed and the epoch. Each process then
loads only its shard of every batch, and a resumed run skips batches without loading them.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import numpy as np
import torch.utils.data
from torch.utils.data import Dataset, DistributedSampler, IterableDataset, Sampler, Subset

from ..batches.batch import Batch, Shard
from ..batches.loader import DataLoader
from ..preprocessing.torch_dataset import loss_terms_of
from ..seeding import draws_nothing, seed_globals, seed_of
from .splitting import Layout, shard_batch, token_counts

#: The indices that a batch sampler yields for one batch.
Keys = list[Any]


def can_plan(loader: object) -> bool:
    """Says whether a loader is just a map-style Dataset, a batch sampler and a collate function."""
    if not is_plain_loader(loader):
        return False
    is_map_style = not isinstance(loader.dataset, IterableDataset)
    return is_map_style and hasattr(loader.batch_sampler, "__len__")


def is_plain_loader(loader: object) -> TypeGuard[torch.utils.data.DataLoader]:
    return getattr(type(loader), "__iter__", None) is torch.utils.data.DataLoader.__iter__


def planned(loader: torch.utils.data.DataLoader, layout: Layout, **options: Any) -> DataLoader:
    """Returns a loader of this process's shards. `options` are its workers and the like."""
    return DataLoader(
        ShardBatches(loader.dataset, loader.collate_fn),
        sampler=LoaderPlan(loader, layout),
        batch_size=None,
        plain_batches=layout.plain_batches,
        **options,
    )


def start_epoch(loader: object, seed: int, epoch: int) -> None:
    """Makes what a loader yields next depend only on the seed and the epoch."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(each, "sampler", None) for each in (loader, batch_sampler)]
    for part in (loader, batch_sampler, *samplers, getattr(loader, "dataset", None)):
        if isinstance(part, DistributedSampler):  # The batch plan does the sharding instead.
            part.num_replicas, part.rank = 1, 0
            part.num_samples = part.total_size = len(part.dataset)  # type: ignore[arg-type]
        if hasattr(part, "set_epoch") and not _is_map_style(part):
            part.set_epoch(epoch)  # type: ignore[union-attr]
        generator = getattr(part, "generator", None)
        if isinstance(generator, torch.Generator) and not isinstance(part, Dataset):
            generator.manual_seed(seed_of(seed, epoch))
    seed_globals(seed_of(seed, epoch))


def _is_map_style(part: object) -> bool:
    """The workers have copies of such a dataset, which a call of `set_epoch` would not reach."""
    return isinstance(part, Dataset) and not isinstance(part, IterableDataset)


class LoaderPlan(Sampler):
    """Yields this rank's shards of a loader's batches, each with the indices of its whole batch."""

    def __init__(self, loader: Any, layout: Layout) -> None:
        self.loader = loader
        self.layout = layout
        self.loss_terms = stated_loss_terms(loader.dataset)
        self.epoch = 0
        self._drawn: tuple[int, list[Keys]] = (-1, [])
        start_epoch(loader, layout.seed, 0)
        self.steps = len(loader.batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.steps * self.layout.micro_batches

    def batches(self, epoch: int) -> list[Keys]:
        """Returns an epoch's batches."""
        samplers = self.loader.batch_sampler, self.loader.sampler
        is_stock = all(type(each).__module__.startswith("torch.") for each in samplers)
        while self._drawn[0] < epoch:
            # A sampler of the user's may keep state, so it is taken through every earlier epoch.
            number = epoch if is_stock else self._drawn[0] + 1
            start_epoch(self.loader, self.layout.seed, number)
            self._drawn = number, [list(keys) for keys in self.loader.batch_sampler]
        return self._drawn[1]

    def __iter__(self) -> Iterator[tuple[Shard, Keys]]:
        epoch, first_step = self.layout.begin(self.epoch)
        first_row = 0
        for step, keys in enumerate(self.batches(epoch)):
            if step >= first_step:
                terms = np.ones(len(keys)) if self.loss_terms is None else self.loss_terms[keys]
                for shard in self.layout.shards(first_row, terms, epoch, step):
                    yield shard, keys
            first_row += len(keys)


def stated_loss_terms(dataset: object) -> np.ndarray | None:
    """Returns a Dataset's attribute `loss_terms`, also through `random_split` or a Subset."""
    if isinstance(dataset, Subset):
        terms = stated_loss_terms(dataset.dataset)
        return None if terms is None else terms[np.asarray(dataset.indices)]
    return loss_terms_of(dataset)


class ShardBatches(Dataset):
    """Loads and collates a shard. Its random numbers are the same in any process or worker.

    The quick way of each stage is tried first, and is given up once it draws a random number.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[object]], object]) -> None:
        self.dataset = dataset
        self.collate = collate
        self.seeds_each_item = False
        self.collates_whole_batches = False

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        """Lets a module read its own Dataset as `trainer.train_dataloader.dataset`."""
        if name == "dataset" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, request: Any) -> Any:
        is_shard = isinstance(request, tuple) and isinstance(request[0], Shard)
        return self._batch(*request) if is_shard else self.dataset[request]

    def _batch(self, shard: Shard, keys: Keys) -> Batch:
        if shard.parts > 1 and not self.collates_whole_batches:
            items = self._items(shard, keys, shard.place)
            batch, is_fixed = draws_nothing(self.collate, items)
            if is_fixed and token_counts(batch) is None:
                return Batch(batch, shard)
            # Only the whole batch shows its masks or mixtures, and how many tokens carry loss.
            self.collates_whole_batches = True
        items = self._items(shard, keys, np.arange(len(keys)))
        seed_globals(seed_of(*shard.seed))
        return shard_batch(self.collate(items), shard)

    def _items(self, shard: Shard, keys: Keys, places: np.ndarray) -> list[object]:
        if not self.seeds_each_item:
            items, is_fixed = draws_nothing(self._fetch, [keys[place] for place in places])
            if is_fixed:
                return items
            self.seeds_each_item = True
        items = []
        for place in places.tolist():
            seed_globals(seed_of(*shard.seed, place))
            items += self._fetch([keys[place]])
        return items

    def _fetch(self, keys: Keys) -> list[object]:
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(keys)
        return [self.dataset[key] for key in keys]
