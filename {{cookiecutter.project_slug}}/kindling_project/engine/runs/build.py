"""Objects from the config's sections. Below this file, nothing knows Hydra."""

import inspect
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from lightning import LightningModule
from lightning_utilities import apply_to_collection
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..batches.datamodule import DataModule
from ..errors import UserError
from ..preparation.earlier import Ancestors, OwnSplits
from ..preprocessing.preprocessor import Stats
from ..preprocessing.request import check_settings
from ..preprocessing.torch_dataset import TorchRows
from ..settings import DataSettings
from .config import Config
from .factory import arguments, factory

SECTIONS = ("model", "loss", "optimizer", "scheduler", "task", "preprocessor", "logger", "trainer")


def check(config: Config) -> None:
    """Finds unknown arguments and fetches the model, before any time is spent on the data."""
    for name in SECTIONS:
        factory(name, config[name])
    if config["task"] is None:
        raise UserError("The experiment needs a task section with a _target_.")


def check_data(data: DataModule) -> None:
    """For a run that has not begun. One that has must be able to go on as it was set up."""
    preprocessor = data.prepared.encoder.preprocessor
    check_settings(preprocessor, data.settings, isinstance(preprocessor, TorchRows))


def datamodule(
    config: Config,
    stats: Stats | None = None,
    test_only: bool = False,
    earlier: OwnSplits | Ancestors | None = None,
) -> DataModule:
    settings = _settings(config["data"] | {"preprocessor": config["preprocessor"]})
    make = factory("preprocessor", config["preprocessor"])
    preprocessor = make() if make else None
    micro_batches = config["trainer"].get("accumulate_grad_batches", 1)
    if not isinstance(micro_batches, int) or not 1 <= micro_batches <= settings.batch_size:
        raise UserError("trainer.accumulate_grad_batches must be from 1 to data.batch_size.")
    dataset = factory("data.dataset", config["data"]["dataset"])
    if dataset and settings.path is not None and settings.path not in _bound(dataset):
        if preprocessor is None:
            raise UserError("data.dataset takes no path. Give it the argument path: ${data.path}.")
        dataset = None  # the user's own files take the place of the experiment's dataset
    seed = config["seed"]
    return DataModule(
        settings, preprocessor, dataset, seed, micro_batches, stats, test_only, earlier
    )


def _bound(make: "partial[Any]") -> list[Any]:
    return [*make.args, *make.keywords.values()]


def _settings(section: Config) -> Any:
    values = {own.name: section[own.name] for own in fields(DataSettings) if own.name in section}
    # The config is resolved already, so a `${` that is left in it is text.
    values = apply_to_collection(values, str, lambda text: text.replace("${", r"\${"))
    try:
        typed = OmegaConf.merge(OmegaConf.structured(DataSettings), values)
        return OmegaConf.to_object(typed)
    except OmegaConfBaseException as error:
        raise UserError(f"data.{error.full_key}: {str(error).splitlines()[0]}.") from error


def task(config: Config, stats: Stats) -> LightningModule:
    """A Task, or any LightningModule: it is given the sections that its constructor asks for."""
    torch.manual_seed(config["seed"])
    make: Any = factory("task", config["task"])
    given: Config = {
        name: factory(name, config[name]) for name in ("model", "optimizer", "scheduler")
    }
    loss = factory("loss", config["loss"])
    given |= {"stats": stats, "loss": loss() if loss and inspect.isclass(loss.func) else loss}
    wanted = arguments(make.func) or given
    return make(**{name: value for name, value in given.items() if name in wanted})
