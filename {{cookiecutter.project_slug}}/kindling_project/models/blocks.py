"""Finds a network's repeated blocks: the units to shard, or to recompute in the backward pass."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


def blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists and sequences that are themselves made of layers."""
    found = []
    for child in module.children():
        listed = isinstance(module, nn.ModuleList | nn.Sequential)
        runs = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if listed and runs and any(child.children()) and any(True for _ in child.parameters()):
            found.append(child)
        else:
            found += blocks(child)
    return found


def checkpoint_activations(module: nn.Module) -> None:
    """Wraps no module, so parameters keep their names and checkpoints load either way."""
    for block in blocks(module):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
