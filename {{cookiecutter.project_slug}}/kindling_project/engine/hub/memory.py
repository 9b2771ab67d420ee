"""Builds a transformers model without holding more copies of its weights than it needs."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from ..modules import deferred

HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def stored_dtype(folder: Path) -> torch.dtype:
    """Returns the type that loses nothing of the files' weights. A config may name another.

    In their own type, transformers maps the weights from the files, and copies none.
    """
    names = set()
    for path in folder.glob("model*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                names |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
        except SafetensorError:
            return torch.float32
    floats = [name for name in names if "F" in name]
    return HALF_TYPES.get(floats[0], torch.float32) if len(floats) == 1 else torch.float32


def _uninitialised(auto_class: Any, config: PreTrainedConfig, **kernels: str) -> PreTrainedModel:
    """The system gives memory to a tensor only when it is written, so this model takes none."""
    with no_init_weights(), torch.random.fork_rng(devices=[]):
        model = auto_class.from_config(config, dtype=torch.float32, **kernels)
    model.tie_weights()
    return model


def to_float32(model: PreTrainedModel, auto_class: Any, new: set[str], frozen: set[Tensor]) -> None:
    """Converts a model from its files' type. For FSDP, the blocks' weights stay in the files.

    `new` names the parameters that the files did not have. The `frozen` ones keep their type.
    """
    if deferred.purpose.get() != "whole":
        names = {parameter: name for name, parameter in model.named_parameters()}
        for parameter in deferred.deferrable(model.base_model):
            if names[parameter] not in new:
                deferred.defer(parameter, parameter.data)
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter not in frozen:
            parameter.data = parameter.data.float()
    _recompute_buffers(model, auto_class)


def _recompute_buffers(model: PreTrainedModel, auto_class: Any) -> None:
    """A constant that the model has computed in half precision, such as a scale, is rounded."""
    config = model.config
    for each in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if each is not None:
            each.dtype = torch.float32
    rounded = [
        (name, buffer)
        for name, buffer in model.named_buffers()
        if buffer.dtype in HALF_TYPES.values()
    ]
    if rounded:
        exact, stored = dict(_uninitialised(auto_class, config).named_buffers()), model.state_dict()
        for name, buffer in rounded:
            buffer.data = buffer.data.float() if name in stored else exact[name].data


@torch.no_grad()
def from_config(auto_class: Any, config: PreTrainedConfig, **kernels: str) -> PreTrainedModel:
    """Returns a model with random weights. If it is to be sharded and loaded, they take no room."""
    if deferred.purpose.get() != "replaced":
        return auto_class.from_config(config, dtype=torch.float32, **kernels)
    model = _uninitialised(auto_class, config, **kernels)
    # The model is tested before it is loaded, so each matrix is a view of a few random numbers.
    for parameter in deferred.deferrable(model.base_model):
        numbers = 0.02 * torch.randn(sum(parameter.shape))
        deferred.defer(parameter, numbers.as_strided(parameter.shape, [1] * parameter.ndim))
    for parameter in model.parameters():
        if deferred.source_of(parameter) is None:
            parameter.normal_(float(parameter.ndim == 1), 0.02)
    return model
