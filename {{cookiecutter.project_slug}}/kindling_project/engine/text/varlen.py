"""Attention over sequences that lie end to end in one line, by FlashAttention's kernel.

Its cost follows each sequence's own length, and it needs no mask. torch's `varlen_attn` calls the
same operator, but offers no dropout, which BERT trains with.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from .packing import bucket_step

#: Some models pass these to their attention. The kernel cannot honour them.
UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask", "alibi")


def line_inputs(batch: dict[str, Tensor], max_length: int) -> dict[str, Any]:
    """Lays a packed batch's tokens in one line, as arguments of a transformers model."""
    line = batch["line"][None]
    names = [name for name in ("input_ids", "token_type_ids", "positions") if name in batch]
    inputs: dict[str, Any] = {name: batch[name].take(line) for name in names}
    inputs["position_ids"] = inputs.pop("positions")
    # A bound on the lengths will do, and one that rarely changes lets a CUDA graph be replayed.
    # The padding at the line's end counts as a sequence too.
    longest = max(batch["real"].shape[1], max_length, bucket_step(line.shape[1]))
    return inputs | {"cu_seq_lens_q": batch["bounds"], "max_length_q": min(longest, line.shape[1])}


def line_positions(batch: dict[str, Tensor]) -> Tensor:
    """Returns where the batch's `label_positions` are in its line."""
    wanted = batch["label_positions"]
    return batch["bounds"].take(batch["segments"].take(wanted)) + batch["positions"].take(wanted)


def is_usable(tokens: Tensor, weights: torch.dtype) -> bool:
    """The kernel needs a GPU and half precision."""
    is_half = torch.is_autocast_enabled("cuda") or weights in (torch.bfloat16, torch.float16)
    return tokens.is_cuda and is_half


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Follows transformers' AttentionInterface. Without the bounds of a line, it is SDPA."""
    bounds = options.get("cu_seq_lens_q")
    if bounds is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    size = query.shape[3]
    is_plain = all(options.get(name) is None for name in UNSUPPORTED)
    if not is_plain or size % 8 or size > 256 or value.shape[3] != size:
        raise ValueError("FlashAttention cannot compute this model's attention.")
    window = options.get("sliding_window")
    if window and "seen_windows" in options:  # The start-up test asks for these.
        options["seen_windows"].append(window)
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if query.is_cuda and torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    compute = _by_kernel if query.is_cuda else _by_mask
    dropout, scale, longest = (
        options.get("dropout"),
        options.get("scaling"),
        options["max_length_q"],
    )
    return compute(
        query, key, value, bounds, longest, dropout or 0.0, scale, is_causal, window
    ), None


def _by_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    dropout: float,
    scale: float | None,
    is_causal: bool,
    window: int | None,
) -> Tensor:
    """Takes [1, heads, tokens, size], and returns [1, tokens, heads, size]."""
    reach = window - 1 if window else None
    return torch.ops.aten._flash_attention_forward(
        *(states.squeeze(0).transpose(0, 1) for states in (query, key, value)),
        *(bounds, bounds, longest, longest),
        dropout_p=dropout,
        is_causal=is_causal,
        return_debug_mask=False,
        scale=scale,
        window_size_left=reach,
        window_size_right=0 if is_causal and window else reach,
    )[0][None]


def _by_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    dropout: float,
    scale: float | None,
    is_causal: bool,
    window: int | None,
) -> Tensor:
    """Computes what the kernel does, slowly. A model is tested with this, in float32."""
    places = torch.arange(query.shape[2], device=query.device)
    sequences = torch.bucketize(places, bounds, right=True)
    distances = places[:, None] - places
    mask = (sequences[:, None] == sequences) & (distances.abs() < (window or longest))
    if is_causal:
        mask &= distances >= 0
    return (
        functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, scale=scale, enable_gqa=True
        )
        .transpose(1, 2)
        .contiguous()
    )


@cache
def kernel_works(device: torch.device) -> bool:
    """Compares the kernel with `_by_mask`. Older GPUs, and some builds of torch, lack it."""
    if device.type != "cuda":
        return False
    generator = torch.Generator().manual_seed(0)
    states = [torch.randn(1, heads, 40, 16, generator=generator) for heads in (4, 2, 2)]
    bounds = torch.tensor([0, 3, 30, 40, 40], dtype=torch.int32)
    on_device = [tensor.to(device, torch.float16) for tensor in states]
    for kind in ((False, None), (True, None), (True, 5), (False, 5)):
        arguments = (32, 0.0, 0.3, *kind)
        try:
            found = _by_kernel(*on_device, bounds.to(device), *arguments)  # type: ignore[call-arg, arg-type]
        except RuntimeError:
            return False
        expected = _by_mask(*states, bounds, *arguments)  # type: ignore[call-arg, arg-type]
        if not torch.allclose(found.float().cpu(), expected, atol=0.02):
            return False
    return True


AttentionInterface.register("varlen", attention)
AttentionMaskInterface.register("varlen", AttentionMaskInterface()["sdpa"])
