"""Works out how long a run trains and validates.

The config's limits count global batches, while Lightning's count micro-batches.
"""

import math
from typing import TypedDict

from lightning import LightningModule
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import CombinedLoader

from ..errors import UserError
from ..modules.task import BaseTask
from ..ordinary.datamodule import OrdinaryDataModule
from ..runs.build import DataModule, data_of
from ..runs.config import Config


class Limits(TypedDict):
    """These are arguments of Lightning's Trainer. A maximum of -1 means that there is none."""

    max_epochs: int
    max_steps: int
    limit_train_batches: int | None
    limit_val_batches: float | None
    val_check_interval: int | None


def trainer_limits(
    config: Config, datamodule: DataModule, module: LightningModule, counts_batches: bool
) -> Limits:
    """`counts_batches` says whether Lightning's global_step will count the global batches.

    If it will not, as with several optimizers, only the user's own `max_steps` limits it.
    """
    section = config.trainer
    micro_batches = data_of(datamodule).batching.micro_batches
    if micro_batches > 1 and not module.automatic_optimization:
        raise UserError("Manual optimisation cannot use trainer.accumulate_grad_batches.")
    epochs = _length(config, "max_epochs")
    steps = _length(config, "max_steps")
    interval = section.get("val_check_interval")
    if isinstance(interval, str):
        raise UserError("trainer.val_check_interval must be a number of batches or a fraction.")
    if config.data.streaming:
        if not steps:
            raise UserError("A stream has no epochs. Set trainer.max_steps.")
        epochs = 1
        interval = interval or 0.1

    train_loader = datamodule.train_dataloader()
    per_epoch = _at_most(config, "limit_train_batches", _steps(train_loader, micro_batches))
    if per_epoch == 0:
        raise UserError("There is no training batch. With drop_last, lower the batch size.")
    if per_epoch is None:
        if not epochs and not steps:
            raise UserError("The data has no length. Set trainer.max_epochs or trainer.max_steps.")
    elif not epochs and not steps:
        auto = config.auto_epochs
        epochs = min(max(math.ceil(auto.steps / per_epoch), auto.least), auto.most)
    # Data with no length may end before its limit, so its steps cannot be counted ahead.
    if per_epoch and counts_batches and sized_len(train_loader) is not None:
        epochs = epochs or math.ceil((steps or 0) / per_epoch)
        steps = min(steps or epochs * per_epoch, epochs * per_epoch)

    # Without check_val_every_n_epoch, Lightning counts a whole-number interval across epochs.
    within_epoch = section.get("check_val_every_n_epoch") is not None
    if interval is None:
        # Only with Lightning's default do its callbacks act at the end of a training epoch.
        interval = None if within_epoch else per_epoch
    elif within_epoch or isinstance(interval, float):
        interval = _limited("val_check_interval", interval, per_epoch)
    loaders = datamodule.val_dataloader()
    return Limits(
        max_epochs=epochs or -1,
        max_steps=steps or -1,
        limit_train_batches=per_epoch and micro_batches * per_epoch,
        limit_val_batches=evaluation_limit(
            config, "limit_val_batches", loaders, datamodule, module
        ),
        val_check_interval=interval and micro_batches * interval,
    )


def evaluation_limit(
    config: Config, key: str, loaders: object, datamodule: DataModule, module: LightningModule
) -> float | None:
    """Converts limit_val_batches or limit_test_batches. Returns 0 if there are no rows."""
    limit = config.trainer.get(key)
    micro_batches = data_of(datamodule).batching.micro_batches
    is_task = isinstance(module, BaseTask)
    if is_empty(loaders):
        return 0
    if not isinstance(datamodule, OrdinaryDataModule):  # Its sampler has applied the limit.
        return 0 if limit == 0 else None
    if limit is None or not is_task:  # An ordinary module's batches stay whole.
        return limit
    if isinstance(limit, float):
        first = CombinedLoader(loaders).flattened[0]
        limit = _limited(key, limit, _steps(first, micro_batches))
    return limit and limit * micro_batches


def is_empty(loaders: object) -> bool:
    """Takes one loader, or a list or a mapping of them."""
    return all(sized_len(loader) == 0 for loader in CombinedLoader(loaders).flattened)


def _steps(loader: object, micro_batches: int) -> int | None:
    length = sized_len(loader)
    return None if length is None else length // micro_batches


def _at_most(config: Config, key: str, available: int | None) -> int | None:
    limit = config.trainer.get(key)
    return available if limit is None else _limited(key, limit, available)


def _limited(key: str, limit: float, available: int | None) -> int | None:
    """Applies a limit. As in Lightning, a float is a fraction and an integer is a count."""
    if isinstance(limit, int):
        return limit if available is None else min(limit, available)
    if limit == 1:
        return available
    if available is None:
        raise UserError(f"The data has no length, so trainer.{key} must be a number of batches.")
    return min(max(int(limit * available), 1 if limit > 0 else 0), available)


def _length(config: Config, key: str) -> int | None:
    value = config.trainer.get(key)
    if value in (None, "auto", -1):
        return None
    if not isinstance(value, int) or value <= 0:
        raise UserError(f"trainer.{key}={value} must be a whole number above 0.")
    return value
