"""What all of this project's tasks share.

A task is a LightningModule around `self.model`. It says what one batch costs, and the engine makes
the result the same on any number of devices. A subclass writes these methods:

  build_model(model)  Returns the nn.Module. `self.stats` has what the data showed.
  step(batch)         Returns the batch's mean `loss`, and outputs with an item for each row.
  score(outputs)      Returns metrics, given the outputs of `step` for a whole split.
  predict(batch)      Returns the columns that predict.py writes.
"""

from collections.abc import Callable

from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..engine import BaseTask, Outputs, Stats

__all__ = ["Outputs", "Task"]

#: `new_lr_factor` never raises a learning rate above this.
MAX_NEW_LR = 2e-3


class Task(BaseTask):
    """`model`, `optimizer` and `scheduler` are the config's sections, as partial functions.

    `new_lr_factor` multiplies the learning rate of the parameters that a pretrained model did not
    bring, such as a new head. The model lists their names in `new_parameters`.
    """

    def __init__(
        self,
        stats: Stats,
        model: Callable[..., nn.Module],
        optimizer: Callable[..., Optimizer],
        scheduler: Callable[..., LRScheduler],
        loss: Callable[..., Tensor] | None = None,
        new_lr_factor: float = 1.0,
        compile: bool = False,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__(stats, model, loss, compile, activation_checkpointing)
        self.make_optimizer = optimizer
        self.make_scheduler = scheduler
        self.new_lr_factor = new_lr_factor

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        new_parameters = getattr(self.model, "new_parameters", ())
        groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                decays = parameter.ndim > 1  # Biases and norms get no weight decay.
                is_new = name.removeprefix("model.") in new_parameters
                groups.setdefault((decays, is_new), []).append(parameter)

        optimizer = self.build_optimizer(self.make_optimizer, list(groups.values()))
        for (decays, is_new), group in zip(groups, optimizer.param_groups, strict=True):
            if is_new and group["lr"] < MAX_NEW_LR:
                group["lr"] = min(MAX_NEW_LR, group["lr"] * self.new_lr_factor)
            if not decays and "weight_decay" in group:
                group["weight_decay"] = 0.0

        scheduler = self.build_scheduler(self.make_scheduler, optimizer)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }
