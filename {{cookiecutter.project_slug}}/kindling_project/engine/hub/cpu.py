"""Dropout and attention that are quick on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

#: Up to this many tokens in a packed row, the attention weights are worth their memory.
MAX_SHORT_LENGTH = 256


def drop(values: Tensor, probability: float) -> Tensor:
    """Applies dropout. It needs few random numbers, as it cuts each 64-bit one into four draws."""
    bits = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: values.numel()].view(values.shape)
    kept = draws >= min(round(probability * 2**16), 2**16 - 1) - 2**15
    return values * kept.to(values.dtype).div_(1 - probability)


class QuickDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        quick = self.training and 0 < self.p < 1 and _eager_on_cpu(input)
        return drop(input, self.p) if quick else super().forward(input)


def speed_up_dropout(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, QuickDropout(child.p))


def short_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Computes attention on short packed rows by plain matrix products, and otherwise by SDPA.

    On such rows, torch's own CPU kernels take twice as long.
    """
    is_short_on_cpu = _eager_on_cpu(query) and key.shape[2] <= MAX_SHORT_LENGTH
    # Only the mask of packed rows is a floating-point one.
    if mask is None or not mask.is_floating_point() or not is_short_on_cpu:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    copies = query.shape[1] // key.shape[1]
    if copies > 1:  # Several query heads use each key head.
        key = key.repeat_interleave(copies, 1)
        value = value.repeat_interleave(copies, 1)
    scaling = options.get("scaling") or query.shape[3] ** -0.5
    scores = (query * scaling) @ key.mT
    weights = (scores + mask.to(scores.dtype)).softmax(3)
    if probability := options.get("dropout"):
        weights = drop(weights, probability)
    return (weights @ value).transpose(1, 2).contiguous(), None


def _eager_on_cpu(values: Tensor) -> bool:
    return values.is_cpu and not torch.compiler.is_compiling()


AttentionInterface.register("short", short_attention)
AttentionMaskInterface.register("short", AttentionMaskInterface()["sdpa"])


def turn_off_dropout(model: nn.Module) -> None:
    """transformers keeps some rates in layers, and others in attributes that are named for them."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or name.endswith("pdrop")):
                setattr(module, name, 0.0)
