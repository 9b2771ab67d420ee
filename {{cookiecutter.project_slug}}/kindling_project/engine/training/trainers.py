"""Lightning's Trainer from the `trainer` section, with its `auto` values settled."""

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
from ..batches.datamodule import DataModule
from ..errors import UserError
from ..modules.blocks import computing_size
from ..runs.config import Config
from ..runs.factory import factory
from ..runs.storage import AtomicCheckpointIO
from .length import limited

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


def precision(accelerator: str, module: nn.Module) -> str:
    """Mixed precision where the hardware has it and the model is large enough to gain from it."""
    if computing_size(module) < 1_000_000:
        return "32-true"
    if accelerator == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if native else "16-mixed"
    capable = torch.cpu.get_capabilities()
    native = accelerator == "cpu" and any(map(capable.get, ("avx512_bf16", "amx_bf16")))
    depthwise = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in module.modules())
    return "bf16-mixed" if native and not depthwise else "32-true"  # those are slower in bfloat16


def for_training(
    config: Config,
    module: LightningModule,
    limits: dict[str, Any],
    callbacks: list[Callback],
    loggers: list[Logger],
) -> Trainer:
    make: Any = factory("trainer", config["trainer"])
    for key in TAKEN_OVER.keys() & make.keywords.keys():
        raise UserError(f"trainer.{key} is managed by the project. Use {TAKEN_OVER[key]}.")
    options = make.keywords | limits
    on_gpus = config["trainer"]["accelerator"] == "cuda"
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


def for_scoring(config: Config, data: DataModule, callbacks: list[Callback]) -> Trainer:
    section = config["trainer"]
    options = {key: section[key] for key in ("accelerator", "devices", "num_nodes")}
    batches = limited(section.get("limit_test_batches"), data.plan("test").steps)
    options |= {
        "strategy": "ddp" if ranks.world_size() > 1 else "auto",
        "limit_test_batches": data.micro_batches * batches,
        "enable_progress_bar": section["enable_progress_bar"],
        "logger": False,
        "callbacks": [*callbacks, _PlainTermination()],
    }
    return _trainer(options)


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
        "callbacks": options["callbacks"] + ([RichProgressBar()] if bar else []),
        "enable_progress_bar": bar,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "enable_checkpointing": any(isinstance(item, Checkpoint) for item in options["callbacks"]),
    }
    try:
        return Trainer(**options | fixed)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"In the trainer section: {error}") from error
