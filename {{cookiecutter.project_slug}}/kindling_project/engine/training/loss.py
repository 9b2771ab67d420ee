"""Follows the training loss."""

import math
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from ...tasks.base import Task
from .. import ranks
from ..errors import UserError, listing
from .loggers import log


class TrainingLoss(Callback):
    """Logs the global batches' mean loss, and stops at one that is not finite.

    Losses stay on the device until they are logged or a checkpoint is due, so no step waits for it.
    """

    def __init__(self, every: int) -> None:
        self.every = every
        self.waiting: list[tuple[torch.Tensor, int, Any]] = []
        self.sum, self.steps, self.step = 0.0, 0, 0
        self.shard: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {"sum": self.sum, "steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.step = trainer.global_step

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Any) -> None:
        """An ordinary module does not weight its shard of an uneven batch, so that is done here."""
        weight = trainer.datamodule.shard.weight  # type: ignore[attr-defined]
        if weight != 1 and not isinstance(module, Task):
            loss.register_hook(lambda gradient: gradient * weight)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        self.shard = trainer.datamodule.shard  # type: ignore[attr-defined]
        if outputs and "loss" in outputs:
            loss = outputs["loss"] * (1 if isinstance(module, Task) else self.shard.weight)
            self.waiting.append((loss, self.step + 1, self.shard))
        if trainer.global_step > self.step:
            self.step, self.steps = trainer.global_step, self.steps + 1
            if self.step % self.every == 0 or self.step == trainer.max_steps:
                self._log(trainer)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._log(trainer)

    def collect(self, trainer: Trainer) -> None:
        waiting, self.waiting = self.waiting, []
        if waiting:
            losses = ranks.all_sum(*torch.stack([loss for loss, _, _ in waiting]).tolist())
            for loss, (_, step, shard) in zip(losses, waiting, strict=True):
                if not math.isfinite(loss):
                    self.step, self.shard = step, shard
                    raise UserError(self.explain(f"The loss is {loss} at", trainer))
                self.sum += loss / trainer.world_size

    def explain(self, problem: str, trainer: Trainer) -> str:
        rows = trainer.datamodule.row_ids(self.shard)  # type: ignore[attr-defined]
        return (
            f"{problem} step {self.step:,}, whose rows are {listing(rows, 64)}. Check those rows, "
            "or lower optimizer.lr; debug=anomaly finds the operation. Checkpoints are unharmed."
        )

    def _log(self, trainer: Trainer) -> None:
        self.collect(trainer)
        if self.steps:
            rate = min(group["lr"] for group in trainer.optimizers[0].param_groups)
            log(trainer, {"train/loss": self.sum / self.steps, "lr": float(rate)})
            trainer.progress_bar_metrics["loss"] = self.sum / self.steps
            self.sum, self.steps = 0.0, 0
