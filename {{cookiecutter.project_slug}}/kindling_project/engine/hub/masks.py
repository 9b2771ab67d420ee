"""Builds attention masks without waiting for the GPU."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel


def always_mask(network: PreTrainedModel) -> None:
    """Stops transformers from reading each batch's padding mask to see whether it is all ones."""
    if network.config._attn_implementation == "sdpa" and network._can_set_attn_implementation():
        network.set_attn_implementation("masked")


def _mask(**options: Any) -> Tensor | None:
    padding = options.get("attention_mask")
    if padding is not None and not padding.is_cpu:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return AttentionMaskInterface()["sdpa"](**options)


AttentionInterface.register("masked", AttentionInterface()["sdpa"])
AttentionMaskInterface.register("masked", _mask)
