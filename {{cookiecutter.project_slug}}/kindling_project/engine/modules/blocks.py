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


def depths(module: nn.Module) -> dict[nn.Parameter, int]:
    """Counts the blocks from each parameter to the output, for layer-wise rate decay.

    Parameters are taken to be in the order of the layers. Those before the first block, such as
    embeddings, are one deeper than it, and those after the last have a depth of 0.
    """
    layers = blocks(module)
    in_blocks = {p: len(layers) - n for n, block in enumerate(layers) for p in block.parameters()}
    result = {}
    below = len(layers) + 1 if layers else 0
    for parameter in module.parameters():
        if parameter in in_blocks:
            below = in_blocks[parameter] - 1
        result[parameter] = in_blocks.get(parameter, below)
    return result
