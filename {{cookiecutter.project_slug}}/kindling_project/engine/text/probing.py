"""Checks of whether a transformers model gives the same result on packed rows as on padded ones.

Comparing outputs is not enough, since random or small weights hide a difference that trained ones
show. So these checks read the architecture, or test something that is exact for any weights.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}


def mixes_tokens_by_attention_only(network: PreTrainedModel, max_length: int) -> bool:
    """Says whether tokens interact only through attention, which is not cut into chunks.

    A convolution or a recurrence would ignore where the sequences of a packed row end.
    """
    config = network.config.get_text_config()
    if any(isinstance(layer, nn.Conv1d) for layer in network.base_model.modules()):
        return False
    if set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS:
        return False
    return (getattr(config, "attention_chunk_size", None) or max_length) >= max_length


def has_short_window(network: PreTrainedModel, max_length: int) -> bool:
    """Says whether attention slides over fewer than `max_length` tokens. A mask would widen it."""
    window = getattr(network.config.get_text_config(), "sliding_window", None)
    return (window or max_length) < max_length


class FinalLogits(NamedTuple):
    """What a language model does to its head's output. Gemma 2 caps it, and Granite scales it."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


def final_logits(network: PreTrainedModel) -> FinalLogits | None:
    """Finds how the logits follow from the body's output. None means that it is not known."""
    seen: list[Tensor] = []

    def replace_by_large_values(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        seen.extend([inputs[0], torch.linspace(-1e3, 1e3, output.numel()).view_as(output)])
        return seen[1].clone()

    inputs = {"input_ids": torch.tensor([[5, 6]]), "use_cache": False}
    with network.get_output_embeddings().register_forward_hook(replace_by_large_values):
        logits = network(**inputs).logits
    if not seen or not torch.equal(seen[0], network.base_model(**inputs)[0]):
        return None
    config = network.config.get_text_config()
    scales = [1.0, 1 / (getattr(config, "logits_scaling", None) or 1)]
    scales += [getattr(config, name, None) or 1.0 for name in ("logit_scale", "lm_head_multiplier")]
    caps = [None, getattr(config, "final_logit_softcapping", None)]
    forms = itertools.starmap(FinalLogits, itertools.product(scales, caps))
    return next((form for form in forms if torch.allclose(form(seen[1]), logits, 1e-5, 1e-5)), None)


def keeps_sequences_apart(
    network: PreTrainedModel,
    logits_of: Callable[[dict[str, Tensor]], Tensor],
    probe: dict[str, Tensor],
    in_line: bool = False,
) -> bool:
    """Checks that no other token affects a packed row's last sequence, by exact zero gradients."""
    segments = probe["segments"]
    last = (probe["starts"] % segments.shape[1]).argmax()
    embedded: list[Tensor] = []

    def track(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # Some models change the embeddings in place.

    with torch.enable_grad(), network.get_input_embeddings().register_forward_hook(track):
        logits = logits_of(probe)[segments.flatten()[probe["label_positions"]] == last]
        [gradient] = torch.autograd.grad(logits.square().sum(), embedded[0])
    if in_line:
        segments = segments.take(probe["line"][None])
    return bool(gradient[segments == last].any()) and not gradient[segments != last].any()
