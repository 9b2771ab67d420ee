"""Finds the parts of a model whose code is a library's, and so is known to depend on its inputs."""

from torch import nn

ENGINE = __name__.rpartition(".gpu.")[0]
LIBRARIES = ("timm.", "transformers.")


def networks(model: nn.Module) -> list[nn.Module]:
    """Returns the outermost timm and transformers modules of a model."""
    if type(model).__module__.startswith(LIBRARIES):
        return [model]
    return [network for child in model.children() for network in networks(child)]


def has_only_known_layers(network: nn.Module) -> bool:
    known = (*LIBRARIES, "torch.", "peft.", f"{ENGINE}.")
    return all(type(layer).__module__.startswith(known) for layer in network.modules())


def hooks_inside(module: nn.Module) -> list[object]:
    """Returns the hooks that a call of `module.forward` would run."""
    tables = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    layers = list(module.modules())[1:]
    return [hook for layer in layers for table in tables for hook in getattr(layer, table).values()]
