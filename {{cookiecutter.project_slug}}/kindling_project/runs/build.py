"""Objects from the config's sections. Below this file, nothing knows Hydra."""

import inspect
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from hydra.utils import get_object
from lightning import LightningModule
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..data.datamodule import DataModule
from ..data.encoding import BY_NAME
from ..data.preprocessor import Stats
from ..data.settings import DataSettings
from ..errors import UserError, suggestion
from ..pretrained import FOLDER_KEYS, model_folder
from . import keys
from .cli import Config

SECTIONS = ("model", "loss", "optimizer", "scheduler", "task", "preprocessor", "logger", "trainer")


def factory(name: str, section: Config | None) -> "partial[Any] | None":
    """The section's `_target_` with its other keys bound. Nested targets are called at once."""
    if section is None:
        return None
    if "_target_" not in section:
        raise UserError(
            f"This experiment has no {name}, yet {name}.{next(iter(section), '')} is set."
        )
    try:
        target = get_object(section["_target_"])
    except ImportError as error:
        raise UserError(f"{name}._target_: {error}".partition("\nAre you sure")[0]) from error
    keys.check_arguments(name, section, target)
    values = {key: _value(f"{name}.{key}", v) for key, v in section.items() if key[0] != "_"}
    for key in FOLDER_KEYS if name in ("model", "preprocessor") else ():
        if values.get(key) is not None:
            values[key] = model_folder(str(values[key]))
    return partial(target, **values)


def _value(name: str, value: Any) -> Any:
    if isinstance(value, list):
        items = [_value(name, item) for item in value]
        return torch.tensor(items).float() if name in ("loss.weight", "loss.pos_weight") else items
    if isinstance(value, dict) and "_target_" in value:
        make: Any = factory(name, value)
        return make if value.get("_partial_") else make()
    return value


def check(config: Config) -> None:
    """Finds unknown arguments and fetches the model, before any time is spent on the data."""
    for name in SECTIONS:
        factory(name, config[name])
    if config["task"] is None:
        raise UserError("The experiment needs a task section with a _target_.")


def datamodule(config: Config, stats: Stats | None = None, test_only: bool = False) -> DataModule:
    data = config["data"]
    try:
        values = {field.name: data[field.name] for field in fields(DataSettings)}
        settings: Any = OmegaConf.to_object(
            OmegaConf.merge(OmegaConf.structured(DataSettings), _literal(values))
        )
    except OmegaConfBaseException as error:
        raise UserError(f"data.{error.full_key}: {str(error).splitlines()[0]}.") from error
    make = factory("preprocessor", config["preprocessor"])
    preprocessor = make() if make else None
    if preprocessor:
        roles = {
            *preprocessor.roles,
            *preprocessor.optional_roles,
            *BY_NAME,
            "id",
            "time",
            "ignore",
        }
        for role in {role for role, name in settings.columns.items() if name} - roles:
            raise UserError(
                f"This task has no data.columns.{role}. {suggestion(role, roles, 'data.columns.')}"
            )
    rounds = config["trainer"].get("accumulate_grad_batches", 1)
    if not isinstance(rounds, int) or not 1 <= rounds <= settings.batch_size:
        raise UserError("trainer.accumulate_grad_batches must be from 1 to data.batch_size.")
    dataset = factory("data.dataset", data["dataset"])
    if dataset and settings.path is not None and settings.path not in dataset.keywords.values():
        if preprocessor is None:
            raise UserError("data.dataset takes no path. Give it the argument path: ${data.path}.")
        dataset = None  # the user's own files take the place of the experiment's dataset
    return DataModule(
        settings,
        preprocessor,
        dataset,
        seed=config["seed"],
        rounds=rounds,
        stats=stats,
        test_only=test_only,
    )


def _literal(value: Any) -> Any:
    """The config is resolved already: a `${` that is left in it is text."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return value.replace("${", r"\${") if isinstance(value, str) else value


def task(config: Config, stats: Stats) -> LightningModule:
    """A Task, or any LightningModule: it is given the sections that its constructor asks for."""
    torch.manual_seed(config["seed"])
    make: Any = factory("task", config["task"])
    offered = {name: factory(name, config[name]) for name in ("model", "optimizer", "scheduler")}
    loss = factory("loss", config["loss"])
    given = offered | {
        "stats": stats,
        "loss": loss() if loss and inspect.isclass(loss.func) else loss,
    }
    wanted = keys.arguments(make.func) or given
    return make(**{name: value for name, value in given.items() if name in wanted})
