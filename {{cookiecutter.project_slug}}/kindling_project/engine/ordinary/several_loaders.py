"""Lets a module that was written for one validation or test loader take several."""

import inspect
from collections.abc import Callable
from functools import partial

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torchmetrics import Metric

from ..errors import UserError


class SeveralLoaders(Callback):
    """Drops the argument `dataloader_idx` for a step that lacks it. Lightning keeps logs apart.

    It is needed only if there are several loaders.
    """

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        split = "test" if stage == "test" else "validation"
        step = getattr(module, f"{split}_step")
        parameters = inspect.signature(step).parameters
        if len(parameters) > 2 or not is_overridden(f"{split}_step", module):
            return
        has_metrics = any(isinstance(part, Metric) for part in module.modules())
        if has_metrics or is_overridden(f"on_{split}_epoch_end", module):
            raise UserError(
                f"There are several {split} sets, and {type(module).__name__} would mix their "
                f"rows in one score. Give its {split}_step the argument dataloader_idx, and keep "
                "a metric for each set."
            )
        setattr(module, f"{split}_step", partial(_first_arguments, step, len(parameters)))


def _first_arguments(
    step: Callable[..., object], count: int, batch: object, batch_idx: int, dataloader_idx: int = 0
) -> object:
    return step(*(batch, batch_idx)[:count])
