"""What all of this project's tasks share.

A task is a LightningModule around `self.model`. It computes the loss of one batch. The engine's
`training_step` calls that, and makes the result the same on any number of devices. A subclass
writes these methods:

  build_model(model)  Returns the nn.Module. `self.stats` has what the data showed.
  step(batch)         Returns the batch's mean `loss`, and outputs with an item for each row.
  score(outputs)      Returns metrics, given the outputs of `step` for a whole split.
  predict(batch)      Returns the columns that predict.py writes.
"""

from collections.abc import Callable
from typing import NamedTuple

from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..engine import BaseTask, Outputs, Stats

__all__ = ["Outputs", "Task"]

#: `new_lr_factor` never raises a learning rate above this.
MAX_NEW_LR = 2e-3


class Group(NamedTuple):
    """What the parameters in one of the optimizer's groups have in common."""

    decays: bool
    is_new: bool
    lr_scale: float
    is_frozen: bool


class Task(BaseTask):
    """`model`, `optimizer` and `scheduler` are the config's sections, as partial functions.

    `new_lr_factor` multiplies the learning rate of the parameters that a pretrained model did not
    bring, such as a new head. The model lists their names in `new_parameters`. `layer_decay`
    multiplies a layer's rate once for each block above it.
    """

    #: The validation score that chooses best.ckpt, unless `checkpoint.monitor` names another.
    monitor = "loss"

    def __init__(
        self,
        stats: Stats,
        model: Callable[..., nn.Module],
        optimizer: Callable[..., Optimizer],
        scheduler: Callable[..., LRScheduler],
        loss: Callable[..., Tensor] | None = None,
        new_lr_factor: float = 1.0,
        compile: bool | str = False,
        activation_checkpointing: bool = False,
        layer_decay: float = 1.0,
        scheduler_interval: str = "auto",
    ) -> None:
        super().__init__(stats, model, loss, compile, activation_checkpointing)
        self.make_optimizer = optimizer
        self.make_scheduler = scheduler
        self.new_lr_factor = new_lr_factor
        self.layer_decay = layer_decay
        self.scheduler_interval = scheduler_interval

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        new_parameters = getattr(self.model, "new_parameters", ())
        depths = self.layer_depths()
        groups: dict[Group, list[nn.Parameter]] = {}
        # Frozen parameters get groups too, in case they are unfrozen later. Those come last.
        for name, parameter in sorted(self.named_parameters(), key=lambda p: -p[1].requires_grad):
            kind = Group(
                decays=parameter.ndim > 1,  # Biases and norms get no weight decay.
                is_new=name.removeprefix("model.") in new_parameters,
                lr_scale=self.layer_decay ** depths[parameter],
                is_frozen=not parameter.requires_grad,
            )
            groups.setdefault(kind, []).append(parameter)

        optimizer = self.build_optimizer(self.make_optimizer, list(groups.values()))
        for kind, group in zip(groups, optimizer.param_groups, strict=False):
            if kind.is_new and group["lr"] < MAX_NEW_LR:
                group["lr"] = min(MAX_NEW_LR, group["lr"] * self.new_lr_factor)
            group["lr"] *= kind.lr_scale
            if not kind.decays and "weight_decay" in group:
                group["weight_decay"] = 0.0

        scheduler = self.build_scheduler(self.make_scheduler, optimizer, self.scheduler_interval)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}
