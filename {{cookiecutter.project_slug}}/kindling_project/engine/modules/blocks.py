"""Finds what any network has: its size, its head, and repeated blocks to shard or recompute."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


def blocks(module: nn.Module) -> list[nn.Module]:
    """Returns the members of the outermost ModuleLists and Sequentials that contain layers."""
    result = []
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if is_list and _is_block(child):
            result.append(child)
        else:
            result += blocks(child)
    return result


def _is_block(module: nn.Module) -> bool:
    has_forward = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    has_parameters = next(module.parameters(), None) is not None
    return has_forward and has_parameters and any(module.children())


def checkpoint_activations(module: nn.Module) -> None:
    """Makes each block recompute its activations in the backward pass.

    No module is wrapped, so parameters keep their names, and a checkpoint loads with or without it.
    """
    for block in blocks(module):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def computing_size(module: nn.Module) -> int:
    """Counts the parameters outside embeddings. An embedding is only looked up."""
    layers = [layer for layer in module.modules() if not isinstance(layer, nn.Embedding)]
    return sum(p.numel() for layer in layers for p in layer.parameters(recurse=False))


def biased_head(module: nn.Module) -> nn.Linear | None:
    """Returns the last linear layer, or None if there is none or it has no bias."""
    linear = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    return linear[-1] if linear and linear[-1].bias is not None else None
