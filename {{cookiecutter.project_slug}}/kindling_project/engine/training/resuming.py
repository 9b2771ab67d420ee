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
        #: The submodules that are trained in evaluation mode, as frozen BatchNorm layers are.
        self.in_eval_mode: list[str] = []

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        frozen = [name for name, value in module.named_parameters() if not value.requires_grad]
        # A plateau schedule may read a score from a validation before the checkpoint.
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        state = {"frozen": frozen, "in_eval_mode": self.in_eval_mode, "metrics": metrics}
        checkpoint["callbacks"][self.state_key] = state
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
        self.in_eval_mode = self.saved["in_eval_mode"]
        for name, part in module.named_modules():
            part.training = part.training and name not in self.in_eval_mode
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

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: object, index: int
    ) -> None:
        if index == 0:  # A save during a validation would find every part in evaluation mode.
            self.in_eval_mode = [name for name, part in module.named_modules() if not part.training]

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning does not step a plateau schedule after an epoch in which it has restarted.
        trainer.fit_loop.on_iteration_done()
