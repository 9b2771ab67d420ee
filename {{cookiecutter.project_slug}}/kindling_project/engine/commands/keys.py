"""Refuses unknown config keys, and suggests the nearest known one.

A section with a `_target_` takes that callable's arguments, so it can be checked only after the
slow imports, by runs/instantiation.py. Every other key must be in train.yaml, and is checked here.
"""

import re
from typing import cast

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import UserError, nearest, suggestion
from ..runs.changes import MODEL_SECTIONS
from ..runs.raw_config import CONFIGS, RawConfig, defaults, flatten, within
from .overrides import Override

#: The sections whose keys train.yaml cannot list: a callable's arguments, or a task's column roles.
OPEN = (
    "datamodule",
    "model",
    "task",
    "preprocessor",
    "loss",
    "optimizer",
    "scheduler",
    "trainer",
    "logger",
    "data.dataset",
    "data.columns",
    "data.extra_validation",
)


def check(config_name: str, typed: list[Override]) -> RawConfig:
    """Checks the overrides in `typed`, and returns the config files' values by dotted key."""
    in_files = _compose_groups(config_name, [override for override in typed if override.is_group])
    known = {key for key, _ in flatten(defaults())}
    open_sections: tuple[str, ...] = OPEN
    if config_name == "train":
        experiment = next((item.choices[0] for item in typed if item.key == "experiment"), None)
        place = f"in configs/experiment/{experiment}.yaml"
        if any(within(key, ("experiment",)) for key in in_files):
            raise UserError(f"The first line {place} must be: # @package _global_")
        for key in in_files:
            _check_key(key, known, OPEN, place, lenient=True)
        known |= {*in_files, "experiment", "debug"}
    elif config_name in ("evaluate", "audit", "predict", "export", "serve"):
        # These open a run, and runs/changes.py checks which of its settings they may change.
        open_sections = (*MODEL_SECTIONS, "data.dataset", "data.columns")
        known = {*in_files, *(key for key in known if key.startswith("data."))}
    else:
        open_sections, known = (), set(in_files)
    for override in typed:
        key = override.key
        if key in OPEN and not override.is_group and not override.value.startswith(("{", "null")):
            raise UserError(f"{key} is a section. Set one of its keys, as {key}.KEY=VALUE.")
        _check_key(key, known, open_sections, "on the command line", lenient=override.added)
        for choice in override.choices:
            _check_kind(key, in_files.get(key), choice)
    return in_files


def _compose_groups(config_name: str, groups: list[Override]) -> RawConfig:
    """Returns the flattened, unresolved config, with the first choice of each group."""
    for group in groups:
        options = [file.stem for file in (CONFIGS / group.key).glob("*.yaml")]
        for choice in group.choices:
            if choice not in options and choice != "null":
                hint = suggestion(choice, options)
                raise UserError(f"There is no {group.key} {choice!r}. {hint}")
    chosen = [f"{group.key}={group.choices[0]}" for group in groups]
    try:
        with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
            composed = cast(RawConfig, OmegaConf.to_container(hydra.compose(config_name, chosen)))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(str(error).partition("Config search path")[0].strip()) from error
    return dict(flatten(composed))


def _check_key(
    key: str, known: set[str], open_sections: tuple[str, ...], place: str, lenient: bool
) -> None:
    """Refuses an unknown key. In an open section, it refuses only a likely typo of a known key.

    That finds the typo without waiting for the slow imports. With `lenient`, such a key passes.
    """
    if key in open_sections or any(within(other, (key,)) for other in known):
        return
    section, _, name = key.rpartition(".")
    if within(key, open_sections):
        siblings = [other.rpartition(".")[2] for other in known if other.startswith(f"{section}.")]
        match = nearest(name, siblings, cutoff=0.8)
        if lenient or not match:
            return
        hint = f"Did you mean {section}.{match}? If {name} is meant, write +{key}."
    else:
        choices = known | {other.partition(".")[0] for other in known}
        same_name = (other for other in sorted(known) if other.endswith(f".{name}"))
        match = nearest(key, choices, cutoff=0.8) or next(same_name, None)
        hint = f"Did you mean {match}?" if match else suggestion(key, choices)
    raise UserError(f"Unknown key {key} {place}. {hint}")


def _check_kind(key: str, default: object, typed: str) -> None:
    """Refuses a word where a number or a boolean belongs. The word `no` would count as true."""
    if not re.fullmatch(r"[A-Za-z_]+", typed) or typed.lower() in ("null", "auto", "inf"):
        return
    if isinstance(default, bool) and typed.lower() not in ("true", "false"):
        raise UserError(f"{key}={typed} must be true or false.")
    if type(default) in (int, float) or key == "optimizer.lr":
        raise UserError(f"{key}={typed} must be a number.")
