"""Checks of whether a transformers model gives the same result on packed rows as on padded ones.

Comparing outputs is not enough, since random or small weights hide a difference that trained ones
show. So these checks read the architecture, or test something that is exact for any weights.
"""

from collections.abc import Callable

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


def head_gives_final_logits(network: PreTrainedModel) -> bool:
    """Returns False for a language model that caps or rescales its logits, as Gemma 2 does."""
    replaced: list[Tensor] = []

    def replace_by_large_values(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        replaced.append(torch.linspace(-1e3, 1e3, output.numel()).view_as(output))
        return replaced[0].clone()

    with network.get_output_embeddings().register_forward_hook(replace_by_large_values):
        logits = network(input_ids=torch.tensor([[5, 6]]), use_cache=False).logits
    return bool(replaced) and torch.equal(logits, replaced[0])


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
