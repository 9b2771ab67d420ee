"""A config section with a `_target_`, as that callable with its arguments checked and bound."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from hydra.utils import get_object

from ..errors import UserError, suggestion
from ..pretrained import FOLDER_KEYS, model_folder
from .config import Config

#: Hydra's own keys. Values are always plain lists and dictionaries, so `_convert_` has no work.
SPECIAL = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")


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
    values = {key: value for key, value in section.items() if key not in SPECIAL}
    known = arguments(target)
    for key in values:
        if key.startswith("_") or (known is not None and key not in known):
            raise UserError(
                f"Unknown key {name}.{key}: {target.__name__} has no such argument. "
                + suggestion(key, known or SPECIAL, f"{name}.")
            )
    positional = section.get("_args_", [])
    if not isinstance(positional, list):
        raise UserError(f"{name}._args_ must be a list.")
    if section.get("_recursive_", True):
        positional = _value(name, positional)
        values = {key: _value(f"{name}.{key}", value) for key, value in values.items()}
    for key in FOLDER_KEYS if name in ("model", "preprocessor") else ():
        if values.get(key) is not None:
            values[key] = model_folder(str(values[key]))
    return partial(target, *positional, **values)


def _value(name: str, value: Any) -> Any:
    if isinstance(value, list):
        items = [_value(name, item) for item in value]
        return torch.tensor(items).float() if name in ("loss.weight", "loss.pos_weight") else items
    if isinstance(value, dict) and "_target_" in value:
        make: Any = factory(name, value)
        return make if value.get("_partial_") else make()
    if isinstance(value, dict):
        return {key: _value(f"{name}.{key}", item) for key, item in value.items()}
    return value


def arguments(target: Callable[..., Any]) -> set[str] | None:
    """The names that a callable takes, through its base classes. None if it takes any."""
    defaults, takes_any = argument_defaults(target)
    return None if takes_any else set(defaults)


def argument_defaults(target: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """Each named argument's default or `Parameter.empty`, and whether it takes other names too."""
    defaults: dict[str, Any] = {}
    classes = getattr(target, "__mro__", ())
    for function in [c.__init__ for c in classes[:-1] if "__init__" in vars(c)] or [target]:
        parameters = inspect.signature(function).parameters.values()
        if function.__qualname__ == "Module.__init__":
            break
        for parameter in parameters:
            named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if named and parameter.name != "self":
                defaults.setdefault(parameter.name, parameter.default)
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            return defaults, False
    return defaults, True
