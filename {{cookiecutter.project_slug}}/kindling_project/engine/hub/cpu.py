"""Dropout and attention that are quick on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

#: The longest line whose attention weights are worth their memory.
SHORT = 256


def drop(values: Tensor, share: float) -> Tensor:
    """Cuts each 64-bit random number into four draws, in place of one number for each element."""
    bits = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: values.numel()].view(values.shape)
    kept = draws >= min(round(share * 2**16), 2**16 - 1) - 2**15
    return values * kept.to(values.dtype).div_(1 - share)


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
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Plain products for short packed lines, where torch's own kernels take twice as long."""
    packed = mask is not None and mask.is_floating_point()
    if not (packed and _eager_on_cpu(query) and key.shape[2] <= SHORT):
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    if (copies := query.shape[1] // key.shape[1]) > 1:
        key = key.repeat_interleave(copies, 1)
        value = value.repeat_interleave(copies, 1)
    scores = (query * (options.get("scaling") or query.shape[3] ** -0.5)) @ key.mT
    weights = (scores + mask.to(scores.dtype)).softmax(3)
    if share := options.get("dropout"):
        weights = drop(weights, share)
    return (weights @ value).transpose(1, 2).contiguous(), None


def _eager_on_cpu(values: Tensor) -> bool:
    return values.is_cpu and not torch.compiler.is_compiling()


AttentionInterface.register("short", short_attention)
AttentionMaskInterface.register("short", AttentionMaskInterface()["sdpa"])
