"""Loads a run's weights into a module, after any hooks in which the module builds its layers."""

from functools import cached_property

from lightning import Callback, LightningModule, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

from ..calibration import unreachable
from ..errors import UserError
from ..modules import deferred
from ..modules.spreading import spread
from ..modules.task import BaseTask
from ..terminal import say
from . import build, devices, storage
from .config import Config
from .folder import RunFolder
from .plain_values import with_arrays
from .storage import ENTRY

#: torch.compile puts this into the names of the weights of a part that it has wrapped.
COMPILED = "_orig_mod."


def load_weights(
    module: LightningModule, saved: storage.Checkpoint, config: Config | None = None
) -> None:
    """Loads a checkpoint as Lightning does. A part may have been compiled then, or now.

    If `config` asks for FSDP, a Task's weights are spread over the ranks.
    """
    module.on_load_checkpoint(with_arrays(saved))
    threshold = config and config.task.get("threshold")
    if threshold and (reason := unreachable(saved.get("calibration", {}), threshold)):
        if config and not config.optimizer:  # A command has opened a trained run.
            raise UserError(reason)
        say(f"Warning: {reason}")  # The run itself must still get its report.
    names = {name.replace(COMPILED, ""): name for name in module.state_dict()}
    weights = saved["state_dict"]
    for name in list(weights):
        weights[names.get(name.replace(COMPILED, ""), name)] = weights.pop(name)
    if config and build.is_sharded(config) and isinstance(module, BaseTask):
        deferred.load_later(module, weights, module.strict_loading)
        spread(module, devices.own_device(config.raw["trainer"]))
    else:
        module.load_state_dict(deferred.whole(weights), strict=module.strict_loading)


def open_model(
    config: Config, run: RunFolder, module: LightningModule | None = None
) -> LightningModule:
    """Returns `module` or a new one, with the run's weights, for a Trainer that will test it.

    A new ordinary module gets them only from that Trainer's LoadWeights.
    """
    saved = storage.load(run.weights, mmap=True)
    is_set_up = module is not None
    module = module or build.build_task(config, saved[ENTRY]["stats"], for_checkpoint=True)
    if is_set_up or isinstance(module, BaseTask):
        load_weights(module, saved, config)
    return module


class LoadWeights(Callback):
    """Loads the run's weights as a test starts. An ordinary module's `setup` may replace layers."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        load_weights(module, storage.load(self.run.weights, mmap=True))


def set_up_for_predicting(module: LightningModule, config: Config, has_own_loaders: bool) -> None:
    """Calls the hooks that come before predicting. An ordinary module's may read `self.trainer`."""
    if not isinstance(module, BaseTask):
        trainer = Trainer(
            accelerator="cpu",
            devices=1,
            plugins=[LightningEnvironment()],
            logger=False,
            enable_checkpointing=False,
        )
        trainer.strategy.connect(module)
        trainer.state.fn, trainer.state.stage = TrainerFn.PREDICTING, RunningStage.PREDICTING
        trainer.datamodule = _DataOnDemand(config) if has_own_loaders else None  # type: ignore[attr-defined]
        module.trainer = trainer
    module.setup("predict")
    module.configure_model()


class _DataOnDemand:
    """Stands in for the data module, and sets that up only if the module reads from it."""

    def __init__(self, config: Config) -> None:
        self._config = config

    @cached_property
    def _datamodule(self) -> object:
        return build.set_up(build.build_datamodule(self._config))

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._datamodule, name)
