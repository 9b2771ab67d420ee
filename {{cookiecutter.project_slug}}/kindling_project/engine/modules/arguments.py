"""Writes a task's arguments into a checkpoint as plain values, and builds them again from those.

They are functions and losses, which Lightning's `save_hyperparameters` could only pickle.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from hydra.utils import get_object
from torch import nn

from ..errors import UserError
from ..runs.plain_values import plain


def describe(arguments: dict[str, object]) -> dict[str, object]:
    """Leaves out an argument that cannot be described, such as a lambda."""
    described = {}
    for name, value in arguments.items():
        with suppress(UserError, AttributeError):
            described[name] = _describe(value)
    return described


def _describe(value: Any) -> object:
    if isinstance(value, partial) and not value.args:
        return _call(value.func, value.keywords) | {"_partial_": True}
    if inspect.isclass(value) or inspect.isfunction(value):
        return _call(value, {}) | {"_partial_": True}
    if isinstance(value, nn.Module):  # A loss keeps its arguments as attributes.
        names = inspect.signature(type(value)).parameters.keys() - {"size_average", "reduce"}
        return _call(type(value), {name: getattr(value, name) for name in sorted(names)})
    if isinstance(value, PurePath):
        return {"_path_": str(value)}
    return plain(value, "")


def _call(function: Callable[..., object], keywords: dict[str, object]) -> dict[str, object]:
    if "<" in function.__qualname__:
        raise UserError("A lambda or a local function has no name to import.")
    described = {name: _describe(value) for name, value in keywords.items()}
    return {"_target_": f"{function.__module__}.{function.__qualname__}", **described}


def rebuild(value: Any) -> object:
    """Builds what `describe` described. The caller must have checked each `_target_`."""
    if isinstance(value, dict) and "_path_" in value:
        return Path(value["_path_"])
    if not isinstance(value, dict) or "_target_" not in value:
        return value
    keywords = {k: rebuild(item) for k, item in value.items() if k not in ("_target_", "_partial_")}
    function = partial(get_object(value["_target_"]), **keywords)
    return function if value.get("_partial_") else function()
