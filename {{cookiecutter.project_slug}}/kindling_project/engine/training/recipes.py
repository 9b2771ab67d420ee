"""The callbacks for the config's sections `freeze` and `averaging`."""

import math
from fnmatch import fnmatchcase

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..errors import UserError, listing
from ..runs import devices
from ..runs.config import Config, FreezeSettings


def recipes(config: Config) -> list[Callback]:
    callbacks: list[Callback] = []
    if config.freeze.parameters:
        callbacks.append(Freezing(config.freeze))
    if config.averaging.decay is not None:
        if config.trainer.get("strategy") == "fsdp":
            raise UserError("averaging.decay cannot be used with trainer=fsdp.")
        # Buffers are copied and not averaged, as averaging would round integer ones down.
        averaging = WeightAveraging(
            device=devices.own_device(config.raw["trainer"]),
            use_buffers=False,
            multi_avg_fn=get_ema_multi_avg_fn(config.averaging.decay),
        )
        callbacks.append(averaging)
    return callbacks


class Freezing(Callback):
    """Keeps some parameters as they are, for the whole run or for its first epochs."""

    def __init__(self, settings: FreezeSettings) -> None:
        self.settings = settings

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.names = _matching(module, self.settings.parameters)
        self.frozen: list[Tensor] = []
        if self.settings.epochs is None:
            self._freeze(module)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Freezes only now what will be unfrozen, so that the optimizer and DDP have it."""
        epochs = self.settings.epochs
        if epochs is None:
            return
        if epochs % 1 and math.isinf(trainer.num_training_batches):
            raise UserError("The data has no length, so freeze.epochs must be a whole number.")
        self._freeze(module)

    def _freeze(self, module: LightningModule) -> None:
        self.frozen = [module.get_parameter(name).requires_grad_(False) for name in self.names]

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, index: int
    ) -> None:
        if not self.frozen or self.settings.epochs is None:
            return
        step_start = index - index % trainer.accumulate_grad_batches
        if (
            trainer.current_epoch + step_start / trainer.num_training_batches
            >= self.settings.epochs
        ):
            while self.frozen:
                self.frozen.pop().requires_grad_(True)


def _matching(module: LightningModule, patterns: str | list[str]) -> list[str]:
    """Returns the trainable parameters that the patterns name. "model." may be left out."""
    names = [name for name, value in module.named_parameters() if value.requires_grad]
    new = getattr(getattr(module, "model", None), "new_parameters", None)
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if pattern == "pretrained" and new is not None:
            found = {name for name in names if name.removeprefix("model.") not in new}
        else:
            forms = [f"{start}{pattern}{end}" for start in ("", "model.") for end in ("", ".*")]
            found = {name for name in names if any(fnmatchcase(name, form) for form in forms)}
        if not found:
            raise UserError(f"freeze.parameters: {pattern!r} matches none of {listing(names)}.")
        chosen |= found
    if len(chosen) == len(names):
        raise UserError("freeze.parameters matches every parameter, so nothing would be trained.")
    return sorted(chosen)
