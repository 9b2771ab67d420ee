"""The part of a task that builds and steps its optimizer and its schedule."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfigType
from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..errors import UserError, check_choice
from .blocks import depths
from .names import score_name


class Optimizing(LightningModule):
    model: Any
    #: The score that chooses the best checkpoint, unless `checkpoint.monitor` names another.
    monitor = "loss"
    #: Set this to "min" or "max" if the monitor's name does not show which is better.
    monitor_mode = "auto"

    #: The checkpoint's number of parameter groups, if training is being resumed.
    _saved_groups: int | None = None
    #: Whether the checkpoint's schedule has been stepped after each batch.
    _was_stepped_by_batch = False

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lets a run go on as it began.

        Release 0.1.0 had no groups for frozen parameters, and stepped every schedule by batch.
        """
        if optimizers := checkpoint.get("optimizer_states"):
            self._saved_groups = len(optimizers[0]["param_groups"])
        if schedules := checkpoint.get("lr_schedulers"):
            steps = checkpoint["global_step"]
            is_ahead = steps > checkpoint["epoch"] + 1
            self._was_stepped_by_batch = is_ahead and schedules[0].get("last_epoch") == steps

    def layer_depths(self) -> dict[nn.Parameter, int]:
        """Returns how many blocks lie between each parameter and the output. A head has 0."""
        return dict.fromkeys(self.parameters(), 0) | depths(self.model)

    def build_optimizer(
        self, optimizer: Callable[..., Optimizer], groups: list[list[nn.Parameter]]
    ) -> Optimizer:
        """Calls the config's `optimizer`, fused if it can be. `lr: auto` is the model's rate."""
        arguments = inspect.signature(optimizer).parameters
        options: dict[str, object] = {}
        # Under 16-mixed, a fused optimizer would unscale the gradients only after clipping.
        may_fuse = self.trainer.precision != "16-mixed"
        if getattr(optimizer, "func", None) is SGD and hasattr(groups[0][0], "to_local"):
            may_fuse = False  # torch's fused SGD cannot update the shards of FSDP.
        if may_fuse and "fused" in arguments and arguments["fused"].default is None:
            options["fused"] = True
        if "lr" in arguments and arguments["lr"].default == "auto":
            options["lr"] = getattr(self.model, "learning_rate", 1e-3)
        if "model" in arguments:
            options["model"] = self.model
        return optimizer([{"params": group} for group in groups[: self._saved_groups]], **options)

    def build_scheduler(
        self, scheduler: Callable[..., LRScheduler], optimizer: Optimizer, interval: str = "auto"
    ) -> LRSchedulerConfigType:
        """Calls the config's `scheduler`, and returns it with the settings that Lightning needs.

        With `auto`, one that takes `total_steps` is stepped after each batch, ReduceLROnPlateau
        after each validation, and any other after each epoch.
        """
        check_choice("task.scheduler_interval", interval, ("auto", "step", "epoch"))
        takes_steps = "total_steps" in inspect.signature(scheduler).parameters
        kind = getattr(scheduler, "func", scheduler)
        if inspect.isclass(kind) and issubclass(kind, ReduceLROnPlateau):
            if interval != "auto":
                raise UserError("A plateau schedule follows validation. Drop scheduler_interval.")
            # `step_plateau` steps it, so Lightning needs only to keep it in the checkpoints.
            return {"scheduler": self._plateau(scheduler, optimizer), "reduce_on_plateau": False}
        if interval == "auto":
            interval = "step" if takes_steps or self._was_stepped_by_batch else "epoch"
        options = {"total_steps": self._schedule_length(interval)} if takes_steps else {}
        return {"scheduler": scheduler(optimizer, **options), "interval": interval}

    def _schedule_length(self, interval: str) -> float:
        trainer = self.trainer
        if interval == "epoch":
            length: float = trainer.max_epochs or 0
        else:
            length = max(trainer.max_steps, 0) or trainer.estimated_stepping_batches
        if trainer.limit_train_batches != 0 and not 0 < length < math.inf:
            raise UserError(f"The schedule needs the run's length. Set trainer.max_{interval}s.")
        return length

    def _plateau(self, scheduler: Callable[..., LRScheduler], optimizer: Optimizer) -> LRScheduler:
        """Gives the schedule the mode of the score that chooses the best checkpoint."""
        if self.trainer.limit_val_batches == 0:
            raise UserError("A plateau schedule needs validation rows.")
        # The run's BestScore has these attributes, and so has a ModelCheckpoint.
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        chooser = next((each for each in callbacks if getattr(each, "monitor", None)), None)
        self._plateau_score = score_name(chooser.monitor if chooser else self.monitor)
        mode = chooser.mode if chooser else self.monitor_mode.replace("auto", "min")
        if isinstance(scheduler, partial) and scheduler.keywords.get("mode", mode) != mode:
            raise UserError(f"scheduler.mode must be {mode}, as it follows {self._plateau_score}.")
        return scheduler(optimizer, mode=mode)

    def step_plateau(self, scores: dict[str, float]) -> None:
        for config in self.trainer.lr_scheduler_configs:
            if self._is_own_plateau(config.scheduler) and self._plateau_score in scores:
                config.scheduler.step(scores[self._plateau_score])  # type: ignore[arg-type]

    def _is_own_plateau(self, scheduler: object) -> bool:
        return isinstance(scheduler, ReduceLROnPlateau) and hasattr(self, "_plateau_score")

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not self._is_own_plateau(scheduler):
            super().lr_scheduler_step(scheduler, metric)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: object = None
    ) -> None:
        """Frees the gradients at once. Lightning would keep them through the next forward pass."""
        optimizer.step(closure=optimizer_closure)
        optimizer.zero_grad()

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Does nothing, since `optimizer_step` has freed the gradients."""

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Lightning's own clipping refuses fused optimizers under any mixed precision."""
        if not gradient_clip_val:
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(parameters, gradient_clip_val)
        else:
            nn.utils.clip_grad_norm_(parameters, gradient_clip_val)
