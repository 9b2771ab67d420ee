"""Follows the training loss."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from .. import ranks
from ..batches.batch import Batch, Shard
from ..batches.loader import DataLoader
from ..errors import UserError, listing
from ..modules.task import BaseTask
from ..ordinary.replayed import ReplayedLoader
from .curves import Curves
from .loggers import log
from .position import steps_done


def shard_of(batch: object, index: int, trainer: Trainer) -> Shard:
    """Returns a batch's shard. A plain batch does not carry one, so the loader is asked for it."""
    if isinstance(batch, Batch):
        return batch.shard
    loader = trainer.train_dataloader
    if not isinstance(loader, DataLoader | ReplayedLoader):
        raise UserError("The data module's train_dataloader must return the engine's DataLoader.")
    return loader.shard_at(index)


class TrainingLoss(Callback):
    """Logs the global batches' mean loss, and stops at one that is not finite.

    Losses stay on the device until they are logged or a checkpoint is due, so no step waits for it.
    """

    #: The shard of the latest batch.
    shard: Shard

    def __init__(self, curves: Curves, row_ids: Callable[[Shard], list[str]]) -> None:
        self.curves = curves
        self.row_ids = row_ids
        #: The losses that are still on the device, each with its step and its shard.
        self.pending: list[tuple[torch.Tensor, int, Shard]] = []
        #: The sum of the losses since the last log, and the number of steps in it.
        self.sum = 0.0
        self.steps = 0
        #: The latest step, and whether the next has returned a loss. A module need not.
        self.step = 0
        self.has_loss = False
        self.logged_step = 0

    def state_dict(self) -> dict[str, float]:
        return {"sum": self.sum, "steps": self.steps}

    def load_state_dict(self, state: dict[str, float]) -> None:
        vars(self).update(state)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.step = self.logged_step = steps_done(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, index: int
    ) -> None:
        self.shard = shard_of(batch, index, trainer)

    def on_before_backward(
        self, trainer: Trainer, module: LightningModule, loss: torch.Tensor
    ) -> None:
        """Weights the shard of an uneven batch for an ordinary module. A Task does that itself."""
        weight = self.shard.weight
        if weight != 1 and not isinstance(module, BaseTask):
            loss.register_hook(lambda gradient: gradient * weight)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: object, index: int
    ) -> None:
        self.curves.add(module, self.shard)
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            loss = outputs["loss"].detach()
            if not isinstance(module, BaseTask):
                # The mean of no loss terms is NaN.
                weight = self.shard.weight
                loss = (loss if weight else loss.nan_to_num()).mean() * weight
            self.pending.append((loss, self.step + 1, self.shard))
            self.has_loss = True
        if steps_done(trainer) > self.step:
            self.step = steps_done(trainer)
            self.steps += self.has_loss
            self.has_loss = False
            if self.step % self.curves.every == 0 or trainer.global_step == trainer.max_steps:
                self._log(trainer)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._log(trainer)

    def collect(self, trainer: Trainer) -> None:
        """Adds all ranks' pending losses to the sum. Raises if one of them is not finite."""
        self.curves.collect(trainer.lightning_module)
        pending, self.pending = self.pending, []
        if not pending:
            return
        losses = ranks.all_sum(*torch.stack([loss for loss, _, _ in pending]).tolist())
        for loss, (_, step, shard) in zip(losses, pending, strict=True):
            if not math.isfinite(loss):
                self.step, self.shard = step, shard
                raise UserError(self.explain(f"The loss is {loss} at"))
            self.sum += loss / trainer.world_size

    def explain(self, problem: str) -> str:
        """Completes a phrase such as "The loss is nan at" with the step, its rows and advice."""
        rows = self.row_ids(self.shard)
        return (
            f"{problem} step {self.step:,}, whose rows are {listing(rows, 64)}. Check those rows, "
            "or lower optimizer.lr; debug=anomaly finds the operation. Checkpoints are unharmed."
        )

    def _log(self, trainer: Trainer) -> None:
        self.collect(trainer)
        if self.step == self.logged_step:
            return
        values = {"train/loss": self.sum / self.steps} if self.steps else {}
        log(trainer, values | self.curves.take(trainer))
        if values:
            trainer.progress_bar_metrics["loss"] = values["train/loss"]
        self.sum, self.steps, self.logged_step = 0.0, 0, self.step
