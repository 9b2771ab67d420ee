"""Keeps a checkpoint to the types that `torch.load(weights_only=True)` accepts."""

import copy
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from ..errors import UserError
from ..secrets import masked

LEAVES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
#: A NumPy array is stored as a dictionary with this one key, and a tensor.
ARRAY = "__numpy_array__"
#: The entry in which a Task stores its constructor's arguments.
ARGUMENTS = "task_arguments"
#: The entries with a constructor's arguments. `save_hyperparameters` fills the last two.
HYPERPARAMETERS = {
    ARGUMENTS: "task",
    "hyper_parameters": "task",
    "datamodule_hyper_parameters": "datamodule",
}


def plain_checkpoint(checkpoint: dict[str, Any], private: set[str]) -> dict[str, Any]:
    """Returns the checkpoint in plain types. It refuses state that has no plain form.

    Hyperparameters that are objects or secrets are left out, since the run's config builds the
    module. `private` names further ones to leave out, as in "task.password".
    """
    result = {}
    for name, value in checkpoint.items():
        if name in HYPERPARAMETERS:
            result[name] = _plain_arguments(HYPERPARAMETERS[name], value, private)
        elif name not in ("hparams_type", "datamodule_hparams_type"):
            result[name] = plain(value, name)
    return result


def _plain_arguments(section: str, arguments: Mapping[str, object], private: set[str]) -> object:
    kept = {}
    for name, value in arguments.items():
        key = f"{section}.{name}"
        try:
            value = plain(value, key)
        except UserError:
            continue
        is_private = key in private or any(other.startswith(f"{name}.") for other in private)
        if name == "stats" or not (is_private or repr(masked(key, value)) != repr(value)):
            kept[name] = value
    return kept


def plain(value: Any, place: str) -> Any:
    """Converts a value. `place` says where in the checkpoint it is, for the error."""
    if type(value) in LEAVES or isinstance(value, torch.Tensor):
        return value
    if OmegaConf.is_config(value):
        return plain(OmegaConf.to_container(value, resolve=True), place)
    if isinstance(value, Mapping):
        # A copy keeps the `_metadata` of a state dict, and the Counter of MultiStepLR.
        result = copy.copy(value) if type(value) in (OrderedDict, Counter) else {}
        result.clear()  # type: ignore[attr-defined]
        for key, item in value.items():
            result[plain(key, place)] = plain(item, f"{place}.{key}")  # type: ignore[index]
        return result
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(plain(item, place) for item in value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {ARRAY: torch.from_numpy(value.copy())}
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Namespace):
        return plain(vars(value), place)
    raise UserError(
        f"The checkpoint's entry {place} is a {type(value).__name__}, which only unpickling could "
        "load. Store it as tensors, numbers, strings, lists and dictionaries."
    )


def with_arrays(value: Any) -> Any:
    """Turns the arrays that `plain` stored as tensors back into arrays, in place if it can."""
    if isinstance(value, dict):
        if ARRAY in value:
            return value[ARRAY].numpy()
        for key, item in value.items():
            value[key] = with_arrays(item)
    elif type(value) in (list, tuple):
        return type(value)(map(with_arrays, value))
    return value
