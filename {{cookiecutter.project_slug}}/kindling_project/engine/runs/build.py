"""Builds the data module and the task from the config."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from datasets import DatasetDict
from lightning import LightningDataModule, LightningModule

from .. import ranks
from ..batches.loader import DataLoader
from ..errors import UserError
from ..modules import deferred
from ..modules.task import BaseTask
from ..ordinary.datamodule import LoaderData, OrdinaryDataModule
from ..pipeline import Batching, DataPipeline, PreparedData, TestRows
from ..preparation.earlier import Ancestors, OwnSplits
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Stats
from ..seeding import seed_globals
from ..terminal import say
from . import devices
from .config import Config
from .instantiation import argument_defaults, as_partial, check_section
from .unused import has_own_loaders, task_sections, uses_pipeline, without_unused


class DataModule(Protocol):
    """What the engine needs of a LightningDataModule that takes the argument `pipeline`."""

    data: PreparedData
    splits: DatasetDict

    def prepare_data(self) -> None: ...
    def setup(self, stage: str) -> None: ...
    def train_dataloader(self) -> DataLoader: ...
    def val_dataloader(self) -> DataLoader | dict[str, DataLoader]: ...
    def test_dataloader(self) -> DataLoader: ...


def data_of(datamodule: DataModule) -> PreparedData | LoaderData:
    return datamodule.loader_data if isinstance(datamodule, OrdinaryDataModule) else datamodule.data


def check(config: Config) -> Config:
    """Finds unknown arguments and fetches the model, before any time is spent on the data.

    Returns the config without the settings that nothing will read.
    """
    if not config.task:
        raise UserError("The experiment needs a task section with a _target_.")
    check_section(config.task)
    check_section(config.datamodule)
    config, unused = without_unused(config)
    if unused:
        say(f"These settings are not used, and are left out of config.yaml: {', '.join(unused)}.")
    sections = config.model, config.loss, config.optimizer, config.scheduler
    for section in (*sections, config.preprocessor, config.logger, config.trainer):
        check_section(section)
    return config


def build_datamodule(
    config: Config,
    earlier_splits: OwnSplits | Ancestors | None = None,
    stats: Stats | None = None,
    test_rows: TestRows = "test split",
) -> Any:
    """Instantiates the `datamodule` section.

    One that takes the argument `pipeline` gets the config's DataPipeline. Any other is wrapped, so
    that its loaders give the same batches on any number of devices and after a resume.
    """
    if not config.datamodule and not has_own_loaders(config):
        raise UserError("The experiment needs a datamodule section with a _target_.")
    micro_batches = config.trainer.get("accumulate_grad_batches", 1)
    if micro_batches == "auto":
        micro_batches = 1  # The run settles it, once there is a task to try a step with.
    most = config.data.batch_size if uses_pipeline(config) else math.inf
    if not isinstance(micro_batches, int) or not 1 <= micro_batches <= most:
        raise UserError("trainer.accumulate_grad_batches must be auto, or 1 to data.batch_size.")
    batching = Batching(
        seed=config.seed,
        micro_batches=micro_batches,
        stream_steps=config.trainer.get("max_steps") or 0,
        accelerator=config.trainer.get("accelerator", "auto"),
        limits={
            "validation": config.trainer.get("limit_val_batches"),
            "test": config.trainer.get("limit_test_batches"),
        },
    )
    if not uses_pipeline(config):
        return OrdinaryDataModule(_ordinary_datamodule(config), config.data, batching)
    preprocessor = build_preprocessor(config)
    dataset = dataset_factory(config)
    pipeline = DataPipeline(
        config.data, preprocessor, dataset, batching, earlier_splits, stats, test_rows
    )
    return as_partial(config.datamodule)(pipeline=pipeline)


def _ordinary_datamodule(config: Config) -> LightningDataModule | LightningModule:
    """A module that has loaders of its own is built a second time, to serve as the data module."""
    seed_globals(config.data.split.seed)
    if has_own_loaders(config):
        return build_task(config, {})
    datamodule = as_partial(config.datamodule)()
    _check_kind(datamodule, LightningDataModule, "datamodule")
    return datamodule


def _check_kind(built: object, kind: type, section: str) -> None:
    if not isinstance(built, kind):
        raise UserError(
            f"{section}._target_: {type(built).__name__} is not a lightning.{kind.__name__}. "
            "If it derives from pytorch_lightning's, write `import lightning.pytorch as pl`."
        )


def set_up(datamodule: DataModule) -> DataModule:
    """Runs the hooks that Lightning would run, for a command that needs the data before that."""
    datamodule.prepare_data()
    datamodule.setup("fit" if isinstance(datamodule, OrdinaryDataModule) else "test")
    return datamodule


def build_preprocessor(config: Config) -> Preprocessor | None:
    return as_partial(config.preprocessor)() if config.preprocessor else None


def dataset_factory(config: Config) -> Callable[..., object] | None:
    """Returns `data.dataset`, unless the user's own `data.path` takes its place."""
    if not config.dataset:
        return None
    make = as_partial(config.dataset)
    if config.data.path is None or config.data.path in (*make.args, *make.keywords.values()):
        return make
    if not config.preprocessor:
        raise UserError(
            "data.dataset takes no path. Give it the argument path: ${data.path}. Without an "
            "input, predict.py predicts the test split."
        )
    return None


def is_sharded(config: Config) -> bool:
    return config.trainer.get("strategy") == "fsdp" and ranks.world_size() > 1


def build_task(config: Config, stats: Stats, for_checkpoint: bool = False) -> LightningModule:
    """Instantiates the `task` section, which may name a Task or any LightningModule.

    Set `for_checkpoint` if a checkpoint's weights are about to replace the task's own.
    """
    seed_globals(config.seed)
    torch.manual_seed(config.seed)
    make = as_partial(config.task)
    purpose: deferred.Purpose = "whole"
    if is_sharded(config) and inspect.isclass(make.func) and issubclass(make.func, BaseTask):
        purpose = "replaced" if for_checkpoint else "sharded"
    with deferred.building(purpose):
        task = make(**_sections_for(make, config, stats))
    _check_kind(task, LightningModule, "task")
    if config.trainer.get("accelerator") == "cuda" and config.gpu.varlen_attention:
        for module in task.modules():
            if hasattr(module, "prepare_for_gpu"):
                module.prepare_for_gpu(devices.own_device(config.raw["trainer"]))
    return task


def task_arguments(config: Config, stats: Stats) -> dict[str, Any]:
    make = as_partial(config.task)
    return make.keywords | _sections_for(make, config, stats)


def _sections_for(make: partial[Any], config: Config, stats: Stats) -> dict[str, object]:
    """Returns those of `stats`, `model`, `optimizer`, `scheduler` and `loss` that a task names.

    The sections come as partial functions, except that a loss class is instantiated.
    """
    named = argument_defaults(make.func)[0]
    given: dict[str, object] = {}
    if "stats" in named and "stats" not in make.keywords:
        given["stats"] = stats
    for name in task_sections(config):
        if section := getattr(config, name):
            given[name] = as_partial(section)
        elif named[name] is inspect.Parameter.empty:
            given[name] = None
    loss = given.get("loss")
    if isinstance(loss, partial) and inspect.isclass(loss.func):
        given["loss"] = loss()
    return given
