"""What any network has: a size, a head, and repeated blocks to shard or to recompute."""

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


def computing_size(module: nn.Module) -> int:
    """The number of parameters outside embeddings, which are only looked up."""
    layers = [layer for layer in module.modules() if not isinstance(layer, nn.Embedding)]
    return sum(p.numel() for layer in layers for p in layer.parameters(recurse=False))


def biased_head(module: nn.Module) -> nn.Linear | None:
    """The last linear layer, if it has a bias."""
    linear = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    return linear[-1] if linear and linear[-1].bias is not None else None
