"""Lightning's Trainer from the `trainer` section, with its `auto` values settled."""

import math
import signal
import sys
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, RichModelSummary, RichProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from .. import ranks
from ..data.datamodule import DataModule
from ..errors import UserError
from . import build
from .cli import Config
from .storage import AtomicCheckpointIO

#: Lightning's arguments that would undo the batch plan or the checkpoints, and what to use instead.
TAKEN_OVER = {
    "overfit_batches": "debug=overfit",
    "fast_dev_run": "debug=one_batch",
    "use_distributed_sampler": "data.sampler",
    "reload_dataloaders_every_n_epochs": "data.sampler",
    "enable_checkpointing": "the checkpoint section",
    "default_root_dir": "run_dir",
    "logger": "logger=NAME",
}


def length(config: Config, data: DataModule) -> dict[str, Any]:
    """The Trainer's limits. The config counts whole batches, and Lightning accumulation rounds."""
    section, rounds = config["trainer"], data.rounds
    epochs, steps = section["max_epochs"], section["max_steps"]
    steps = None if steps == -1 else steps
    for key, value in (("max_epochs", epochs), ("max_steps", steps)):
        if value not in (None, "auto", -1) and not (isinstance(value, int) and value > 0):
            raise UserError(f"trainer.{key}={value} must be a whole number above 0.")
    interval = section["val_check_interval"]
    if data.settings.streaming:
        if not steps:
            raise UserError("A stream has no epochs. Set trainer.max_steps.")
        data.stream_steps, epochs, interval = steps, 1, interval or 0.1
    per_epoch = _batches(section["limit_train_batches"], data.plan("train").steps)
    if epochs in (None, "auto", -1):
        auto = config["auto_epochs"]
        enough = min(max(math.ceil(auto["steps"] / per_epoch), auto["least"]), auto["most"])
        epochs = math.ceil(steps / per_epoch) if steps else enough
    if isinstance(interval, str):
        raise UserError("trainer.val_check_interval must be a number of batches or a share.")
    in_epoch = section["check_val_every_n_epoch"] is not None or isinstance(interval, float | None)
    validations = data.plan("validation").steps
    return {
        "max_epochs": epochs,
        "max_steps": min(steps or math.inf, epochs * per_epoch),
        "limit_train_batches": rounds * per_epoch,
        "val_check_interval": rounds * (_batches(interval, per_epoch) if in_epoch else interval),
        "limit_val_batches": rounds * _batches(section["limit_val_batches"], validations),
    }


def _batches(limit: float | None, available: int) -> int:
    if isinstance(limit, float):
        limit = max(int(limit * available), limit > 0)
    return available if limit is None else min(limit, available)


def precision(accelerator: str, module: nn.Module) -> str:
    """Mixed precision where the hardware has it and the model is large enough to gain from it."""
    layers = [layer for layer in module.modules() if not isinstance(layer, nn.Embedding)]
    if sum(p.numel() for layer in layers for p in layer.parameters(recurse=False)) < 1_000_000:
        return "32-true"
    if accelerator == "cuda":
        return (
            "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
        )
    capable = torch.cpu.get_capabilities()
    native = accelerator == "cpu" and (capable.get("avx512_bf16") or capable.get("amx_bf16"))
    depthwise = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in layers)
    return "bf16-mixed" if native and not depthwise else "32-true"  # those are slower in bfloat16


def for_training(
    config: Config,
    module: LightningModule,
    limits: dict[str, Any],
    callbacks: list[Callback],
    loggers: list[Logger],
) -> Trainer:
    make: Any = build.factory("trainer", config["trainer"])
    for key in TAKEN_OVER.keys() & make.keywords.keys():
        raise UserError(f"trainer.{key} is managed by the project. Use {TAKEN_OVER[key]}.")
    options, on_gpus = make.keywords | limits, config["trainer"]["accelerator"] == "cuda"
    if options["precision"] == "auto":
        options["precision"] = precision(options["accelerator"], module)
    if options["sync_batchnorm"] is True and ranks.world_size() > 1 and not on_gpus:
        raise UserError("torch has SyncBatchNorm for GPUs only. Set trainer.sync_batchnorm=auto.")
    if options.pop("sync_batchnorm") and on_gpus and ranks.world_size() > 1:
        options["plugins"] = [SyncedBatchNorm(), *(options.get("plugins") or [])]
    options["strategy"] = _strategy(options["strategy"])
    summary = [RichModelSummary(max_depth=2)] if options.pop("enable_model_summary") else []
    options["callbacks"] = [*callbacks, *summary, *(options.get("callbacks") or [])]
    return _trainer(options | {"logger": loggers})


def for_scoring(config: Config, data: DataModule) -> Trainer:
    section = config["trainer"]
    options = {
        key: section[key] for key in ("accelerator", "devices", "num_nodes", "enable_progress_bar")
    }
    limit = data.rounds * _batches(section.get("limit_test_batches"), data.plan("test").steps)
    strategy = "ddp" if ranks.world_size() > 1 else "auto"
    return _trainer(
        options
        | {
            "strategy": strategy,
            "limit_test_batches": limit,
            "logger": False,
            "callbacks": [_PlainTermination()],
        }
    )


class SyncedBatchNorm(LayerSync):
    """torch's own conversion drops the activation that timm's BatchNorm layers carry."""

    def apply(self, model: nn.Module) -> nn.Module:
        timm = sys.modules.get("timm.layers")
        return (timm or nn.SyncBatchNorm).convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # outside training, they are plain BatchNorm layers


class _PlainTermination(Callback):
    """Lightning's SIGTERM handler can hang in a collective, and scoring has nothing to save."""

    def on_test_start(self, *_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _strategy(name: Any) -> Any:
    if ranks.world_size() == 1:
        return "auto"
    if name == "fsdp":
        from .sharding import ShardedStrategy  # half a second of imports

        return ShardedStrategy()
    if name == "auto":  # without the search, a parameter that a step leaves unused is an error
        return DDPStrategy(find_unused_parameters=True, gradient_as_bucket_view=True)
    return name


def _trainer(options: dict[str, Any]) -> Trainer:
    # The processes exist already, so Lightning must not start its own or adopt SLURM's.
    cluster = TorchElasticEnvironment() if ranks.world_size() > 1 else LightningEnvironment()
    bar = options["enable_progress_bar"]
    bar = sys.stdout.isatty() if bar == "auto" else bar
    fixed = {
        "plugins": [cluster, AtomicCheckpointIO(), *(options.get("plugins") or [])],
        "callbacks": options["callbacks"] + [RichProgressBar() for _ in range(bar)],
        "enable_progress_bar": bar,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "enable_checkpointing": any(isinstance(item, Checkpoint) for item in options["callbacks"]),
    }
    try:
        return Trainer(**options | fixed)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"In the trainer section: {error}") from error
