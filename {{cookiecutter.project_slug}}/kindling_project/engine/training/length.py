"""How long a run trains and validates. The config counts whole batches, and Lightning micro_batches."""

import math
from typing import Any

from ..batches.datamodule import DataModule
from ..errors import UserError
from ..runs.config import Config


def trainer_limits(config: Config, data: DataModule) -> dict[str, Any]:
    section, micro_batches = config["trainer"], data.micro_batches
    epochs, steps = section["max_epochs"], section["max_steps"]
    steps = None if steps == -1 else steps
    for key, value in (("max_epochs", epochs), ("max_steps", steps)):
        if value not in (None, "auto", -1) and not (isinstance(value, int) and value > 0):
            raise UserError(f"trainer.{key}={value} must be a whole number above 0.")
    interval = section["val_check_interval"]
    if data.settings.streaming:
        if not steps:
            raise UserError("A stream has no epochs. Set trainer.max_steps.")
        data.stream_steps, epochs, interval = steps, 1, interval or 0.1
    per_epoch = limited(section["limit_train_batches"], data.plan("train").steps)
    if epochs in (None, "auto", -1):
        auto = config["auto_epochs"]
        enough = min(max(math.ceil(auto["steps"] / per_epoch), auto["least"]), auto["most"])
        epochs = math.ceil(steps / per_epoch) if steps else enough
    if isinstance(interval, str):
        raise UserError("trainer.val_check_interval must be a number of batches or a share.")
    in_epoch = section["check_val_every_n_epoch"] is not None or isinstance(interval, float | None)
    validations = data.plan("validation").steps
    return {
        "max_epochs": epochs,
        "max_steps": min(steps or math.inf, epochs * per_epoch),
        "limit_train_batches": micro_batches * per_epoch,
        "val_check_interval": micro_batches
        * (limited(interval, per_epoch) if in_epoch else interval),
        "limit_val_batches": micro_batches * limited(section["limit_val_batches"], validations),
    }


def limited(limit: float | None, available: int) -> int:
    if isinstance(limit, float):
        limit = max(int(limit * available), limit > 0)
    return available if limit is None else min(limit, available)
