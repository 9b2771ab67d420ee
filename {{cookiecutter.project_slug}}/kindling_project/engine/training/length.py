"""Works out how long a run trains and validates.

The config's limits count global batches, while Lightning's count micro-batches.
"""

import math
from typing import TypedDict

from torch.utils.data import DataLoader

from ..errors import UserError
from ..runs.build import DataModule
from ..runs.config import Config


class Limits(TypedDict):
    """These are arguments of Lightning's Trainer."""

    max_epochs: int
    max_steps: int
    limit_train_batches: int
    limit_val_batches: int
    val_check_interval: int


def trainer_limits(config: Config, datamodule: DataModule, counts_batches: bool) -> Limits:
    """`counts_batches` says whether Lightning's global_step will count the global batches.

    If it will not, as with several optimizers, only the user's own `max_steps` limits it.
    """
    section = config.trainer
    micro_batches = datamodule.data.batching.micro_batches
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
    per_epoch = limited(section.get("limit_train_batches"), train_loader, micro_batches)
    if epochs is None and steps:
        epochs = math.ceil(steps / per_epoch) if counts_batches else -1
    elif epochs is None:
        auto = config.auto_epochs
        epochs = min(max(math.ceil(auto.steps / per_epoch), auto.least), auto.most)

    # Without check_val_every_n_epoch, Lightning counts a whole-number interval across epochs.
    if section.get("check_val_every_n_epoch") is not None or isinstance(interval, float | None):
        interval = _at_most(interval, per_epoch)
    val_loader = datamodule.val_dataloader()
    val_batches = limited(section.get("limit_val_batches"), val_loader, micro_batches)
    if counts_batches:
        steps = min(steps or epochs * per_epoch, epochs * per_epoch)
    return Limits(
        max_epochs=epochs,
        max_steps=steps or -1,
        limit_train_batches=micro_batches * per_epoch,
        limit_val_batches=micro_batches * val_batches,
        val_check_interval=micro_batches * interval,
    )


def limited(limit: float | None, loader: DataLoader, micro_batches: int) -> int:
    """Returns how many of a loader's global batches a `limit_*_batches` setting allows."""
    return _at_most(limit, len(loader) // micro_batches)


def _at_most(limit: float | None, available: int) -> int:
    """Applies a limit. As in Lightning, a float is a fraction and an integer is a count."""
    if limit is None:
        return available
    if isinstance(limit, float):
        minimum = 1 if limit > 0 else 0
        limit = max(int(limit * available), minimum)
    return min(limit, available)


def _length(config: Config, key: str) -> int | None:
    value = config.trainer.get(key)
    if value in (None, "auto", -1):
        return None
    if not isinstance(value, int) or value <= 0:
        raise UserError(f"trainer.{key}={value} must be a whole number above 0.")
    return value
