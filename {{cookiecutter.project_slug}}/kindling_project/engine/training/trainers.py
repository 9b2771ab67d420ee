"""Builds the arguments of Lightning's Trainer from the `trainer` section, resolving `auto`."""

import signal
import sys
from typing import Any

from hydra.utils import get_object
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.callbacks import (
    Checkpoint,
    ModelSummary,
    ProgressBar,
    RichModelSummary,
    RichProgressBar,
)
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.utilities import CombinedLoader
from torch import nn

from .. import ranks
from ..errors import UserError
from ..gpu.speed_ups import speed_ups, takes_images
from ..modules.spreading import wait_for_others
from ..modules.task import BaseTask
from ..ordinary.several_loaders import SeveralLoaders
from ..runs import precision
from ..runs.build import DataModule
from ..runs.config import Config, Section
from ..runs.storage import AtomicCheckpointIO
from ..seeding import EvaluationSeeding
from .length import evaluation_limit
from .replicas import CheckedGather, EvaluateAlone, LateParameters

TrainerArguments = dict[str, Any]

#: Lightning's arguments that would undo the batch plan or the checkpoints, and what to use instead.
TAKEN_OVER = {
    "overfit_batches": "debug=overfit",
    "fast_dev_run": "debug=one_batch",
    "use_distributed_sampler": "data.sampler",
    "reload_dataloaders_every_n_epochs": "data.sampler",
    "enable_checkpointing": "the checkpoint section",
    "default_root_dir": "run_dir",
    "logger": "logger=NAME",
    "enable_autolog_hparams": "config.yaml, which the loggers get",
}


def check_trainer(section: Section) -> None:
    if get_object(section.get("_target_")) is not Trainer:
        raise UserError("trainer._target_ must be lightning.Trainer. Build another in train.py.")
    managed = TAKEN_OVER.keys() & (section.values or {})
    if managed:
        key = min(managed)
        raise UserError(f"trainer.{key} is managed by the project. Use {TAKEN_OVER[key]}.")


def for_training(
    config: Config,
    arguments: TrainerArguments,
    module: LightningModule,
    datamodule: DataModule,
    callbacks: list[Callback],
) -> TrainerArguments:
    """Completes `arguments`, which are those of the `trainer` section."""
    arguments = dict(arguments)
    if arguments["precision"] == "auto":
        arguments["precision"] = precision.for_training(arguments["accelerator"], module)
    precision.hold_frozen(module, precision.DTYPES.get(arguments["precision"]))
    arguments["strategy"] = _strategy(arguments["strategy"], config)

    # These are the arguments, such as task.login, that hold a value from the environment.
    private = {".".join(key.split(".")[:2]) for key in config.origin.references}
    plugins: list[object] = [
        AtomicCheckpointIO(type(datamodule).__qualname__, private),
        *(arguments.get("plugins") or []),
    ]
    sync_batchnorm = arguments.pop("sync_batchnorm")
    if sync_batchnorm and ranks.world_size() > 1 and arguments["accelerator"] == "cuda":
        plugins.append(SyncedBatchNorm())
    elif sync_batchnorm is True and ranks.world_size() > 1:
        raise UserError("torch has SyncBatchNorm for GPUs only. Set trainer.sync_batchnorm=auto.")

    if arguments["accelerator"] == "cuda" and not arguments.get("deterministic"):
        # cuDNN then times its algorithms for each new shape, so the shapes must be few.
        arguments.setdefault("benchmark", takes_images(module))
    callbacks = [*callbacks, *speed_ups(config, module)]

    if ranks.world_size() > 1:
        callbacks = [_WithoutSignalBroadcast(), *callbacks]
    if ranks.world_size() > 1 and config.trainer.get("strategy") != "fsdp":
        callbacks = [LateParameters(), *callbacks]
    if arguments["enable_model_summary"] and not _has(callbacks, ModelSummary):
        callbacks = [*callbacks, RichModelSummary(max_depth=2)]
    loaders = datamodule.val_dataloader()
    return arguments | _common_arguments(config, module, loaders, callbacks, plugins)


def for_testing(
    config: Config, module: LightningModule, datamodule: DataModule, callbacks: list[Callback]
) -> TrainerArguments:
    """Returns the arguments for a test. A model that is spread over the ranks needs no strategy."""
    section = config.trainer
    loaders = datamodule.test_dataloader()
    limit = evaluation_limit(config, "limit_test_batches", loaders, datamodule, module)
    return {
        **{key: section.get(key) for key in ("accelerator", "devices", "num_nodes")},
        "strategy": "ddp" if ranks.world_size() > 1 else "auto",
        "limit_test_batches": limit,
        "benchmark": False,
        "inference_mode": section.get("inference_mode", True),
        **_common_arguments(config, module, loaders, [*callbacks, _PlainTermination()], []),
    }


def _common_arguments(
    config: Config,
    module: LightningModule,
    loaders: object,
    callbacks: list[Callback],
    plugins: list[object],
) -> TrainerArguments:
    """`loaders` are those of the validation or of the test."""
    # The processes exist already, so Lightning must not start its own or adopt those of SLURM.
    cluster = TorchElasticEnvironment() if ranks.world_size() > 1 else LightningEnvironment()
    if not isinstance(module, BaseTask):
        callbacks = [EvaluationSeeding(config.seed), *callbacks]
        if len(CombinedLoader(loaders).flattened) > 1:
            callbacks = [SeveralLoaders(), *callbacks]
    if ranks.world_size() > 1:
        alone = [] if isinstance(module, BaseTask) else [EvaluateAlone()]
        callbacks = [_SharingWeights(), CheckedGather(), *alone, *callbacks]
    has_bar = config.trainer.get("enable_progress_bar")
    if has_bar == "auto":
        has_bar = sys.stdout.isatty() or _has(callbacks, ProgressBar)
    if has_bar and not _has(callbacks, ProgressBar):
        callbacks = [*callbacks, RichProgressBar()]
    return {
        "plugins": [cluster, *plugins],
        "callbacks": callbacks,
        "enable_progress_bar": has_bar,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "enable_checkpointing": _has(callbacks, Checkpoint),
        # The loggers get the run's config instead, which has its secrets masked.
        "enable_autolog_hparams": False,
    }


def _has(callbacks: list[Callback], kind: type[Callback]) -> bool:
    return any(isinstance(callback, kind) for callback in callbacks)


class SyncedBatchNorm(LayerSync):
    """Converts with timm if it is in use. torch's conversion drops timm's fused activations."""

    def apply(self, model: nn.Module) -> nn.Module:
        timm = sys.modules.get("timm.layers")
        return (timm or nn.SyncBatchNorm).convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # Outside training, the layers act as plain BatchNorm.


class _WithoutSignalBroadcast(Callback):
    """Stops Lightning from broadcasting a flag before each batch, which waits for the GPU.

    The Checkpoints callback agrees on stop signals through the CPU instead.
    """

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


class _SharingWeights(Callback):
    def on_test_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        wait_for_others(trainer.lightning_module)


class _PlainTermination(Callback):
    """Lets SIGTERM kill a test, which has nothing to save.

    Lightning's own handler can hang in a collective.
    """

    def on_test_start(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _strategy(name: str | Strategy, config: Config) -> str | Strategy:
    if ranks.world_size() == 1:
        return "auto"
    if name == "fsdp":
        from .sharding import ShardedStrategy  # Its imports take half a second.

        return ShardedStrategy(config.fsdp)
    if name == "auto":
        # Without find_unused_parameters, a parameter that a step leaves unused is an error.
        return DDPStrategy(find_unused_parameters=True, gradient_as_bucket_view=True)
    return name
