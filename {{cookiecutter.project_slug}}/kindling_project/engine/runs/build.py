"""Builds the data module and the task from the config."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from datasets import DatasetDict
from lightning import LightningModule

from ..batches.loader import DataLoader
from ..errors import UserError
from ..pipeline import Batching, DataPipeline, PreparedData, TestRows
from ..preparation.earlier import Ancestors, OwnSplits
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Stats
from .config import Config
from .instantiation import arguments, as_partial, check_section


class DataModule(Protocol):
    """What the engine needs of the LightningDataModule that `datamodule._target_` names."""

    data: PreparedData
    splits: DatasetDict

    def prepare_data(self) -> None: ...
    def setup(self, stage: str) -> None: ...
    def train_dataloader(self) -> DataLoader: ...
    def val_dataloader(self) -> DataLoader: ...
    def test_dataloader(self) -> DataLoader: ...


def check(config: Config) -> None:
    """Finds unknown arguments and fetches the model, before any time is spent on the data."""
    sections = config.model, config.loss, config.optimizer, config.scheduler, config.task
    for section in (*sections, config.preprocessor, config.logger, config.trainer):
        check_section(section)
    if not config.task:
        raise UserError("The experiment needs a task section with a _target_.")


def build_datamodule(
    config: Config,
    earlier_splits: OwnSplits | Ancestors | None = None,
    stats: Stats | None = None,
    test_rows: TestRows = "test split",
) -> Any:
    """Instantiates the `datamodule` section, and gives it the config's DataPipeline."""
    if not config.datamodule:
        raise UserError("The experiment needs a datamodule section with a _target_.")
    make = as_partial(config.datamodule)
    accepted = arguments(make.func)
    if accepted and "pipeline" not in accepted:
        raise UserError(
            f"datamodule._target_: {make.func.__name__} does not take the argument `pipeline`. "
            "Derive it from this project's DataModule."
        )
    micro_batches = config.trainer.get("accumulate_grad_batches", 1)
    if not isinstance(micro_batches, int) or not 1 <= micro_batches <= config.data.batch_size:
        raise UserError("trainer.accumulate_grad_batches must be from 1 to data.batch_size.")
    batching = Batching(
        seed=config.seed,
        micro_batches=micro_batches,
        stream_steps=config.trainer.get("max_steps") or 0,
        accelerator=config.trainer.get("accelerator", "auto"),
    )
    preprocessor = build_preprocessor(config)
    dataset = dataset_factory(config)
    pipeline = DataPipeline(
        config.data, preprocessor, dataset, batching, earlier_splits, stats, test_rows
    )
    return make(pipeline=pipeline)


def set_up(datamodule: DataModule) -> DataModule:
    """Runs the hooks that Lightning would run, for a command that needs the data before that."""
    datamodule.prepare_data()
    datamodule.setup("test")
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
        raise UserError("data.dataset takes no path. Give it the argument path: ${data.path}.")
    return None


def build_task(config: Config, stats: Stats) -> LightningModule:
    """Instantiates the `task` section, which may name a Task or any LightningModule.

    Its constructor gets those of `stats`, `model`, `optimizer`, `scheduler` and `loss` that it
    takes. The sections come as partial functions, except that a loss class is instantiated.
    """
    torch.manual_seed(config.seed)
    make = as_partial(config.task)
    available: dict[str, object] = {"stats": stats}
    for section in (config.model, config.optimizer, config.scheduler, config.loss):
        available[section.name] = as_partial(section) if section else None
    loss = available["loss"]
    if isinstance(loss, partial) and inspect.isclass(loss.func):
        available["loss"] = loss()
    accepted = arguments(make.func) or available
    return make(**{name: value for name, value in available.items() if name in accepted})
