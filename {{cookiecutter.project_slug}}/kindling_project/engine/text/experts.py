"""The load-balancing loss of mixture-of-experts language models.

transformers computes it over a whole batch, which would make it depend on how the batch is sharded
among devices. Here the same function is applied to each sequence alone.
"""

import sys

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..errors import UserError
from ..hub.loading import Options


def balancing_options(options: Options) -> Options:
    """Asks for the router's logits if a coefficient is set. Without them, it has no effect."""
    if not options.get("router_aux_loss_coef"):
        return options
    if options.get("output_router_logits") is False:
        raise UserError("model.router_aux_loss_coef needs model.output_router_logits=true.")
    return options | {"output_router_logits": True}


def wants_balancing(network: PreTrainedModel) -> bool:
    config = network.config.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return False
    if not getattr(config, "router_aux_loss_coef", 0):
        return False
    if not hasattr(sys.modules[type(network).__module__], "load_balancing_loss_func"):
        raise UserError(
            f"transformers has no load-balancing loss for a {config.model_type} model. "
            "Set model.router_aux_loss_coef=0."
        )
    return True


def balancing_losses(
    network: PreTrainedModel, router_logits: tuple[Tensor, ...], sequences: Tensor
) -> Tensor:
    """Returns each sequence's load-balancing loss, multiplied by the config's coefficient.

    `sequences` holds the sequence that each token belongs to, or -1 for padding.
    """
    config = network.config.get_text_config()
    loss = sys.modules[type(network).__module__].load_balancing_loss_func
    layers = [layer.reshape(sequences.numel(), -1).float() for layer in router_logits]
    experts = layers[0].shape[1]
    top_k = getattr(network, "num_experts_per_tok", None) or config.num_experts_per_tok
    losses = []
    for sequence in range(int(sequences.max()) + 1):
        tokens = (sequences.flatten() == sequence).nonzero()[:, 0]
        losses.append(loss(tuple(layer[tokens] for layer in layers), experts, top_k))
    return config.router_aux_loss_coef * torch.stack(losses)
