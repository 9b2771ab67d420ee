"""Adds peft's LoRA adapters to a transformers model, and freezes its pretrained weights."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import UserError
from ..modules import deferred
from .frozen import BaseWeights, FrozenLinear, QuantizedLinear


@dataclass
class LoraSettings:
    """The keys of a `model` section that are not arguments of the model's config."""

    lora_rank: int = 0
    #: None means twice the rank.
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    #: A list of layers' names, or a regular expression. None means the body's linear layers.
    lora_targets: list[str] | str | None = None
    base_bits: int | None = None

    @classmethod
    def pop_from(cls, options: dict[str, Any]) -> "LoraSettings":
        names = [field.name for field in fields(cls) if field.name in options]
        settings = cls(**{name: options.pop(name) for name in names})
        if not settings.lora_rank and (used := [name for name in names if vars(settings)[name]]):
            raise UserError(f"model.{used[0]} needs model.lora_rank, such as 16.")
        if settings.lora_rank < 0 or not 0 <= settings.lora_dropout < 1:
            raise UserError("model.lora_rank must be 0 or more, and .lora_dropout from 0 to 1.")
        if settings.base_bits not in (None, 4):
            raise UserError("model.base_bits must be 4 or null.")
        if settings.base_bits and deferred.purpose.get() != "whole":
            raise UserError("model.base_bits=4 cannot be used with FSDP.")
        return settings


def body_linears(network: Any) -> dict[str, nn.Module]:
    """Returns the linear layers that come before the head. GPT-2 calls them Conv1D."""
    head = network.get_output_embeddings()
    body = set(network.base_model.modules()) - {head}
    return {
        name: layer
        for name, layer in network.named_modules()
        if layer in body and (type(layer) is nn.Linear or type(layer).__name__ == "Conv1D")
    }


def add_lora(network: Any, settings: LoraSettings, new: set[str], digest: str | None) -> None:
    """`new` names the weights that the files lack. Without files, there is no `digest`."""
    import peft  # Its import takes seconds, which full fine-tuning need not wait for.

    linears = body_linears(network)
    # A classifier's head is trained in full. A language model's is as large as its embeddings.
    body = set(network.base_model.parameters())
    has_own_head = network.get_output_embeddings() is None
    trained = {
        parameter
        for name, parameter in network.named_parameters()
        if name in new or (has_own_head and parameter not in body)
    }
    # A pooler may be new or pretrained, and must have the same layers when the run is reopened.
    targets = settings.lora_targets or [name for name in linears if "pooler" not in name]
    config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        lora_dropout=settings.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=not any(isinstance(layer, nn.Linear) for layer in linears.values()),
    )
    try:
        peft.inject_adapter_in_model(config, network)
    except ValueError as error:
        raise UserError(f"model.lora_targets: {str(error).splitlines()[0]}") from error
    for layer in network.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.lora_A.float()
            layer.lora_B.float()
            layer.reset_lora_parameters("default", True)  # They were rounded to the base's type.
            layer.forward = partial(_forward, layer)
    for parameter in trained:
        parameter.requires_grad_()
    for layer in linears.values():
        if type(layer) is nn.Linear and not layer.weight.requires_grad and digest:
            layer.__class__ = FrozenLinear
            if settings.base_bits:
                QuantizedLinear.convert(layer)
    if digest:
        named = network.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in named if not parameter.requires_grad}
        network.base_weights = BaseWeights(network, frozen, digest)


def _forward(layer: Any, input: Tensor) -> Tensor:
    """Computes what peft's layer does, with one cast of the input and no further large tensor."""
    if torch.is_autocast_enabled(input.device.type):
        input = input.to(torch.get_autocast_dtype(input.device.type))
    output = layer.base_layer(input)
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    narrow = functional.linear(layer.lora_dropout["default"](input), down)
    flat = output.flatten(0, -2), narrow.flatten(0, -2)
    return torch.addmm(*flat, up.T, alpha=layer.scaling["default"]).view_as(output)
