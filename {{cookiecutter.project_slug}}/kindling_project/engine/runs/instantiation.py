"""Wraps Hydra's `instantiate`, and first refuses any argument that the target does not take."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import hydra.utils
import torch
from hydra.errors import InstantiationException
from lightning_utilities import apply_to_collection

from ..errors import UserError, escape_interpolation, suggestion
from ..pretrained import FOLDER_KEYS, model_folder
from .config import Section
from .raw_config import RawConfig

HYDRA_KEYS = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")
#: torch's losses take these arguments only as tensors.
TENSOR_KEYS = ("loss.weight", "loss.pos_weight")


def as_partial(section: Section) -> partial[Any]:
    """Returns the section's target with its arguments bound. Nested targets are built at once.

    The caller passes further arguments to the result, and never through Hydra. Hydra would turn
    dataclasses into configs, and would resolve a `${` in the user's data.
    """
    check_section(section)
    # The values are resolved already. `instantiate` resolves them twice more, so escape them twice.
    values = apply_to_collection(section.values, str, escape_interpolation)
    values = apply_to_collection(values, str, escape_interpolation)
    try:
        bound = hydra.utils.instantiate(values, _partial_=True, _convert_="all")
    except InstantiationException as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise
    keywords = bound.keywords | _model_folders(section)
    for key, value in keywords.items():
        if f"{section.name}.{key}" in TENSOR_KEYS and isinstance(value, list):
            keywords[key] = torch.tensor(value).float()
    return partial(bound.func, *bound.args, **keywords)


def check_section(section: Section) -> None:
    """Refuses unknown arguments, also in nested targets, and fetches any pretrained model."""
    if section.values is None:
        return
    if "_target_" not in section.values:
        key = next(iter(section.values), "")
        raise UserError(f"This experiment has no {section.name}, but {section.name}.{key} is set.")
    _check_value(section.name, section.values)
    _model_folders(section)


def _model_folders(section: Section) -> RawConfig:
    """Returns a local folder for each model name in the section. Targets get those, not names."""
    if section.name not in ("model", "preprocessor"):
        return {}
    names = {key: section.get(key) for key in FOLDER_KEYS}
    return {key: model_folder(str(name)) for key, name in names.items() if name is not None}


def _check_value(name: str, value: object) -> None:
    if isinstance(value, list):
        for item in value:
            _check_value(name, item)
    elif isinstance(value, dict):
        if "_target_" in value:
            _check_arguments(name, value)
        if value.get("_recursive_", True):
            for key, item in value.items():
                _check_value(f"{name}.{key}", item)


def _check_arguments(name: str, values: RawConfig) -> None:
    try:
        target = hydra.utils.get_object(values["_target_"])
    except ImportError as error:
        raise UserError(f"{name}._target_: {error}".partition("\nAre you sure")[0]) from error
    known = arguments(target)
    for key in values:
        is_unknown = key.startswith("_") or (known is not None and key not in known)
        if is_unknown and key not in HYDRA_KEYS:
            raise UserError(
                f"Unknown key {name}.{key}: {target.__name__} has no such argument. "
                + suggestion(key, known or HYDRA_KEYS, f"{name}.")
            )
    if not isinstance(values.get("_args_", []), list):
        raise UserError(f"{name}._args_ must be a list.")


def arguments(target: Callable[..., object]) -> set[str] | None:
    """Returns the argument names of a callable and its base classes, or None if it takes any."""
    defaults, takes_any = argument_defaults(target)
    return None if takes_any else set(defaults)


def argument_defaults(target: Callable[..., object]) -> tuple[dict[str, object], bool]:
    """Returns the default of each named argument, and whether the target takes other names too.

    A required argument has `Parameter.empty`. If a constructor passes its **kwargs on to its base
    class, that class's arguments count too.
    """
    defaults: dict[str, object] = {}
    classes = getattr(target, "__mro__", ())[:-1]  # The last one is `object`.
    constructors = [cls.__init__ for cls in classes if "__init__" in vars(cls)]
    for function in constructors or [target]:
        parameters = inspect.signature(function).parameters.values()
        if function.__qualname__ == "Module.__init__":
            break
        for parameter in parameters:
            named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if named and parameter.name != "self":
                defaults.setdefault(parameter.name, parameter.default)
        others = [parameter for parameter in parameters if parameter.kind == parameter.VAR_KEYWORD]
        if not others:
            return defaults, False
        if not _passes_on(function, others[0].name):
            break
    return defaults, True


def _passes_on(constructor: Callable[..., object], name: str) -> bool:
    """Says whether a constructor calls another with **name."""
    try:
        source = inspect.getsource(constructor)
    except (OSError, TypeError):  # It was typed at a prompt, or is not written in Python.
        return False
    return bool(re.search(rf"\.__init__\(.*\*\*{name}\b", source, re.DOTALL))
