"""A saved run's config, made fit for this machine and for other data.

A run's folder may come from someone else, so it is treated as data: nothing in it is unpickled or
interpolated, and it can name only this project's tasks and models, torch's layers and transforms.
"""

import importlib.util
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from hydra.utils import get_object

from ..errors import UserError
from ..pretrained import FOLDER_KEYS
from . import keys
from .cli import CONFIGS, PACKAGE, Config
from .folder import RunFolder
from .launch import MACHINE_KEYS

OWN = tuple(f"{PACKAGE.name}.{part}." for part in ("tasks", "models", "data.digits"))
LAYERS = ("torch.nn.", "torchvision.transforms.")
#: How the training files were found and cut down. Other files start from the defaults.
SOURCE_KEYS = (
    "path",
    "validation_path",
    "test_path",
    "files_in",
    "corrections",
    "sheet",
    "encoding",
    "filter",
    "subset",
    "overfit",
    "streaming",
    "hub_revision",
)


def open_config(run: RunFolder, overrides: Config) -> Config:
    """The run's config, for this machine. `overrides` has a `data` and a `trainer` section."""
    if not run.record or not run.best.exists():
        raise UserError(f"{run.path} has no checkpoints/best.ckpt yet. Train it first.")
    config: Config = run.config | {"optimizer": None, "scheduler": None, "logger": None}
    defaults, data = (
        yaml.safe_load((CONFIGS / "train.yaml").read_bytes())["data"],
        overrides["data"],
    )
    reset = [key for key in defaults if keys.within(f"data.{key}", MACHINE_KEYS)]
    reset += SOURCE_KEYS if "path" in data else ()
    if str(data.get("path")).lower().endswith(".txt") and "column_names" not in data:
        same_form = str(config["data"]["path"]).lower().endswith(".txt")
        reset += [] if same_form else ["column_names"]  # lines of text, whose commas part nothing
    if "path" in data:
        config["data"]["pair"]["path"] = None
    old_path = config["data"]["path"]
    config["data"] = _merge(defaults | config["data"] | {key: defaults[key] for key in reset}, data)
    if dataset := config["data"]["dataset"]:
        dataset |= {k: config["data"]["path"] for k, v in dataset.items() if v == old_path and v}
    rounds = config["trainer"]["accumulate_grad_batches"]
    config["trainer"] = overrides["trainer"] | {"accumulate_grad_batches": rounds}
    config["task"] |= dict.fromkeys(
        config["task"].keys() & {"compile", "activation_checkpointing"}, False
    )
    for section in filter(None, (config["model"], config["preprocessor"])):
        section |= {k: str(run.path / place) for k, place in FOLDER_KEYS.items() if section.get(k)}
        if "pretrained" in section:
            section["pretrained"] = False
        section.pop("attn_implementation", None)  # which can name code on the Hub
    for name in _code_named(config):
        _check_allowed(name, run)
    return config


def _merge(base: Config, changes: Config) -> Config:
    nested = {
        k: _merge(base[k], v)
        for k, v in changes.items()
        if isinstance(base.get(k), dict) and isinstance(v, dict)
    }
    return base | changes | nested


def _code_named(value: Any) -> Iterator[str]:
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from _code_named(item)
        elif key in ("_target_", "map") and item:
            yield str(item).replace(":", ".")


def _check_allowed(name: str, run: RunFolder) -> None:
    """Beside OWN and LAYERS, a module of the user's passes: neither installed nor in the run."""
    top = name.partition(".")[0]
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    foreign = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
    foreign += [*site.getsitepackages(), site.getusersitepackages(), str(run.path.absolute())]
    on_disk = [place for place in places if Path(place).is_absolute()]
    local = (
        top != PACKAGE.name
        and on_disk
        and not any(Path(p).is_relative_to(f) for p in on_disk for f in foreign)
    )
    if local or name.startswith(OWN + LAYERS):
        try:
            target = get_object(name)
        except ImportError as error:
            raise UserError(f"{run.path} needs {name}, which this project lacks.") from error
        # Where it is defined counts, not what it was reached through.
        home = f"{getattr(target, '__module__', '')}."
        layer = isinstance(target, type) and issubclass(target, torch.nn.Module)
        if (
            home.startswith(OWN)
            or (local and home.startswith(f"{top}."))
            or (layer and home.startswith(LAYERS))
        ):
            return
    raise UserError(
        f"{run.path}/config.yaml would run {name}, which is not on the allow-list. If you trust "
        f"it, add its prefix to OWN in {PACKAGE.name}/runs/saved.py."
    )
