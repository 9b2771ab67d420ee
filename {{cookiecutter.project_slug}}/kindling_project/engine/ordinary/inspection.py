"""Looks at a user's loader before training, to learn how far its batches can be relied on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from lightning.pytorch.utilities import CombinedLoader

from .. import ranks
from ..batches.loader import DataLoader
from ..errors import UserError
from ..preprocessing.contents import content_hash, dataset_contents
from .planned import LoaderPlan, can_plan, is_plain_loader, planned
from .replayed import ReplayedLoader
from .splitting import Layout


@dataclass(frozen=True)
class Inspection:
    #: Whether each process's loader yields other rows by itself.
    is_sharded: bool
    #: The number of rows in an epoch, if it is known.
    rows: int | None
    #: Changes with the data, but not with the number of processes.
    fingerprint: str
    warnings: list[str]


def inspect_loader(loader: Any, name: str, layout: Layout) -> Inspection:
    """Loads the first batch twice. `name` is the loader's, as in train_dataloader."""
    if isinstance(loader, Iterator) and not isinstance(loader, CombinedLoader):
        raise UserError(f"{name} returns an iterator, which ends after one epoch. Return a loader.")
    if can_plan(loader):
        return _inspect_planned(planned(loader, Layout(layout.seed, layout.training)), name)
    return _inspect_replayed(loader, name, layout)


def _inspect_planned(loader: DataLoader, name: str) -> Inspection:
    plan = loader.sampler
    assert isinstance(plan, LoaderPlan)
    batches = plan.batches(0)
    if len(set(ranks.all_gather(content_hash(batches)))) > 1:
        raise UserError(
            f"The sampler of {name} draws other batches in each process. Give it a seed, and let "
            "it yield all rows: the run shards each batch itself."
        )
    rows = sum(map(len, batches))
    if not rows:
        return Inspection(False, 0, "", [])
    # This comes first, since reading a batch may fill a cache within the dataset.
    is_numbered = isinstance(batches[0][0], Integral)
    contents = dataset_contents(plan.loader.dataset) if is_numbered else ""
    request = next(iter(plan))
    first, second = (loader.dataset[request].inputs for _ in range(2))
    is_repeatable = content_hash(first) == content_hash(second)
    warnings = []
    if not is_repeatable:
        warnings.append(
            f"The data of {name} draws from a random generator of its own, so a resumed run or "
            "another number of devices gets other numbers. Draw from torch's, NumPy's or Python's "
            "global generator, which is seeded for each row."
        )
    elif len(set(ranks.all_gather(content_hash(first)))) > 1:
        raise UserError(
            f"{name} has other data in each process. Seed its split or shuffle, and give every "
            "process all rows: the run shards each batch itself."
        )
    return Inspection(False, rows, contents, warnings)


def _inspect_replayed(loader: Any, name: str, layout: Layout) -> Inspection:
    replayed = ReplayedLoader(loader, replace(layout, plain_batches=True), False, **options(loader))
    first, second = (next(replayed.read(0), None) for _ in range(2))
    replayed.close()
    if first is None and layout.training:
        raise UserError(f"{name} yields no batch on rank {ranks.rank()}.")
    hashes = ranks.all_gather((content_hash(first), content_hash(second)))
    is_repeatable = all(one == other for one, other in hashes)
    is_sharded = len(set(hashes)) > 1
    if is_sharded and not is_repeatable and not layout.training:
        raise UserError(
            f"{name} yields other batches each time, so several processes cannot count each row "
            "once. Do not shuffle it, or give it a seed."
        )
    if is_sharded and layout.training and layout.micro_batches > 1:
        raise UserError(
            f"{name} gives each process batches of its own, which accumulate_grad_batches cannot "
            "split. Leave that at 1."
        )
    warnings = []
    if layout.training and not is_repeatable:
        warnings.append(f"{name} yields other batches each time, so a resumed run is not exact.")
    elif layout.training:
        warnings.append(
            f"{name} cannot be indexed, so a resumed run reads its epoch again and skips the "
            "batches that are done. That is exact only if it yields the same batches again."
        )
    if layout.training and is_sharded:
        warnings.append(
            f"{name} gives each process other rows, so the result depends on their number."
        )
    elif first and first[1] is None and layout.training and layout.world_size > 1:
        warnings.append(
            f"The batches of {name} cannot be split, so every process trains on all of each, and "
            "none saves time. A single DataLoader with a batch_size can be split."
        )
    return Inspection(is_sharded, None, "", warnings)


def options(loader: object) -> dict[str, Any]:
    """Returns the arguments of a DataLoader that decide how it loads, and not what."""
    if not is_plain_loader(loader):
        return {}
    names = ["num_workers", "pin_memory", "worker_init_fn"]
    if loader.num_workers:
        names += ["persistent_workers", "prefetch_factor", "timeout", "multiprocessing_context"]
    return {name: getattr(loader, name) for name in names}
