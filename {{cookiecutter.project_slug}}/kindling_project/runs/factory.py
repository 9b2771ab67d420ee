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
    given = {key: value for key, value in section.items() if not key.startswith("_")}
    known = arguments(target)
    for key in given:
        if known is not None and key not in known:
            raise UserError(
                f"Unknown key {name}.{key}: {target.__name__} has no such argument. "
                + suggestion(key, known, f"{name}.")
            )
    values = {key: _value(f"{name}.{key}", value) for key, value in given.items()}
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


def arguments(target: Callable[..., Any]) -> set[str] | None:
    """The names that a callable takes, through its base classes. None if it takes any."""
    names: set[str] = set()
    classes = getattr(target, "__mro__", ())
    for function in [c.__init__ for c in classes[:-1] if "__init__" in vars(c)] or [target]:
        parameters = inspect.signature(function).parameters.values()
        if function.__qualname__ == "Module.__init__":
            break
        names |= {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            return names - {"self"}
    return None
