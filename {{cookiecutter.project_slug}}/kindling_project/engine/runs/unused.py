"""Finds the settings that an ordinary module or data module never reads.

One that was typed on the command line is refused. The others are left out of the run's config.
"""

import copy
from dataclasses import replace
from functools import reduce

from hydra.utils import get_object
from lightning import LightningModule

from ..errors import UserError
from .config import Config, Section
from .instantiation import argument_defaults
from .raw_config import defaults, within

#: The sections that a task's constructor gets, if it has arguments of these names.
TASK_SECTIONS = ("model", "loss", "optimizer", "scheduler")
#: The `data` keys that apply to an ordinary data module too.
COMMON_DATA_KEYS = ("num_workers", "pin_memory", "cache_dir", "split")


def task_sections(config: Config) -> list[str]:
    """Returns the sections that the task takes. A key of the same name in `task` replaces one."""
    named = _named_arguments(config.task)
    own = config.task.values or {}
    return [name for name in TASK_SECTIONS if name in named and name not in own]


def uses_pipeline(config: Config) -> bool:
    """Says whether the `data` section gives the rows, rather than loaders of the user's own."""
    if has_own_loaders(config):
        return False
    is_set = "pipeline" in (config.datamodule.values or {})
    return "pipeline" in _named_arguments(config.datamodule) and not is_set


def has_own_loaders(config: Config) -> bool:
    """Says whether the task has a train_dataloader, and the config gives it no other data."""
    if config.data.path or config.dataset or not config.task:
        return False
    if config.datamodule and "pipeline" not in _named_arguments(config.datamodule):
        return False
    hook = getattr(get_object(config.task.get("_target_")), "train_dataloader", None)
    return hook not in (None, LightningModule.train_dataloader)


def _named_arguments(section: Section) -> dict[str, object]:
    return argument_defaults(get_object(section.get("_target_")))[0] if section else {}


def unused_keys(config: Config) -> tuple[str, ...]:
    keys = [name for name in TASK_SECTIONS if name not in task_sections(config)]
    if not uses_pipeline(config):
        data = config.raw["data"]
        keys += ["preprocessor", "export_splits"]
        keys += [f"data.{key}" for key in data if key not in COMMON_DATA_KEYS]
        keys += [f"data.split.{key}" for key in data["split"] if key != "seed"]
    # A key is used after all if another refers to it, as in batch_size: ${data.batch_size}.
    links = config.origin.links
    referred = [key for name, key in links if not within(name, tuple(keys))]
    return tuple(key for key in keys if not any(within(other, (key,)) for other in referred))


def without_unused(config: Config) -> tuple[Config, list[str]]:
    """Returns the config with its unused keys at their defaults, and those that this changed."""
    unused = unused_keys(config)
    raw, default = copy.deepcopy(config.raw), defaults()
    changed = []
    for key in unused:
        *sections, name = key.split(".")
        ours, usual = (reduce(dict.__getitem__, sections, each) for each in (raw, default))
        value = ours.get(name)
        typed = [other for other in config.origin.typed if within(other, (key,))]
        if value is not None and (typed or (key == "data.overfit" and value)):
            raise UserError(_refusal(config, typed[0] if typed else key))
        if value != usual.get(name):
            changed.append(key)
        ours[name] = usual.get(name)
    references = {k: v for k, v in config.origin.references.items() if not within(k, unused)}
    return replace(Config.read(raw), origin=replace(config.origin, references=references)), changed


def _refusal(config: Config, key: str) -> str:
    section = key.partition(".")[0]
    if section not in TASK_SECTIONS:
        return (
            f"{key} has no effect, since your own loaders give the batches. Set the data module's "
            "arguments instead, as datamodule.KEY=VALUE."
        )
    task = config.task.get("_target_").rpartition(".")[2]
    if section in (config.task.values or {}):
        return f"{key} has no effect, since task.{section} is set. Write task.{key} instead."
    return (
        f"{key} has no effect, since {task} does not take the argument `{section}`. Set its own "
        "arguments instead, as task.KEY=VALUE."
    )
