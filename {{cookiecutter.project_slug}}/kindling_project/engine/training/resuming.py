"""Saves and restores the parts of a run's state that Lightning's checkpoints leave out."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from .position import steps_done


class ResumedState(Callback):
    """Hooks often change these at an epoch's start, which a run that resumes in mid-epoch skips."""

    def __init__(self, micro_batches: int) -> None:
        self.micro_batches = micro_batches
        self.saved: dict[str, Any] = {}

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        frozen = [name for name, value in module.named_parameters() if not value.requires_grad]
        # A plateau schedule may read a score from a validation before the checkpoint.
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        checkpoint["callbacks"][self.state_key] = {"frozen": frozen, "metrics": metrics}
        if trainer.accumulate_grad_batches != self.micro_batches:  # A callback has changed it.
            checkpoint["callbacks"][self.state_key]["accumulate"] = trainer.accumulate_grad_batches

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Runs after the optimizers are built, so that they get the same groups as at first."""
        if not self.saved:
            return
        frozen = set(self.saved["frozen"])
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for name, value in self.saved["metrics"].items():
            trainer.callback_metrics[name] = torch.tensor(value)

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, index: int
    ) -> None:
        accumulate = self.saved.pop("accumulate", None)
        if accumulate and index > 0:
            trainer.accumulate_grad_batches = accumulate
        # Lightning logs by this counter, which gains a step at some resumes.
        trainer.fit_loop.epoch_loop._batches_that_stepped = steps_done(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning does not step a plateau schedule after an epoch in which it has restarted.
        trainer.fit_loop.on_iteration_done()
