"""Compiles a model for training. No module is wrapped, so the parameters keep their names."""

import importlib.util
import os
import shutil
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..modules.blocks import blocks, computing_size
from .networks import hooks_inside, networks

#: For a model of at least so many parameters, the steps after which compiling has repaid its time.
STEPS_TO_REPAY = ((500_000_000, 600), (50_000_000, 5_000), (1_000_000, 10_000))


class CompiledInTraining:
    """Stands in for a module's method. Scoring has other shapes, and runs without compiling."""

    def __init__(self, module: nn.Module, name: str, dynamic: bool | None) -> None:
        self.module = module
        self.plain: Callable[..., Any] = getattr(type(module), name)
        self.compiled = torch.compile(self.plain, dynamic=dynamic)

    def __call__(self, *args: object, **kwargs: object) -> object:
        function = self.compiled if self.module.training else self.plain
        return function(self.module, *args, **kwargs)


def compile_model(model: nn.Module) -> None:
    """Compiles a transformer's blocks, which share one compilation, or else a whole network."""
    # The lengths of texts vary, so they are compiled for any length at once.
    dynamic = True if hasattr(model, "test_packing") else None
    for network in networks(model) or [model]:
        repeated = _repeated_blocks(network) if network is not model else []
        for part in repeated or [network]:
            # Blocks share their compiled code, which would not notice the hooks of one of them.
            if not (repeated and hooks_inside(part)):
                part.forward = CompiledInTraining(part, "forward", dynamic)
    for name in getattr(model, "compiled_methods", ()):
        setattr(model, name, CompiledInTraining(model, name, dynamic))


def _repeated_blocks(network: nn.Module) -> list[nn.Module]:
    """Returns the blocks that are alike, if they hold most of the network's parameters."""
    layers = [block for block in blocks(network) if type(block) is not nn.Sequential]
    kinds = [(type(block), *(p.shape for p in block.parameters())) for block in layers]
    counts = Counter(kinds)
    repeated = [block for block, kind in zip(layers, kinds, strict=True) if counts[kind] > 1]
    is_few_kinds = sum(count > 1 for count in counts.values()) <= 2
    is_most = 3 * sum(map(computing_size, repeated)) > sum(map(computing_size, blocks(network))) * 2
    return repeated if is_few_kinds and is_most else []


def is_worth_it(model: nn.Module, steps: float) -> bool:
    """Decides `task.compile=auto` on a GPU. Compiling needs Triton and a C compiler."""
    has_compiler = "CC" in os.environ or any(map(shutil.which, ("gcc", "clang")))
    has_triton = importlib.util.find_spec("triton") and torch.cuda.get_device_capability() >= (8, 0)
    size = computing_size(model)
    repays = any(size >= least and steps >= needed for least, needed in STEPS_TO_REPAY)
    return bool(has_compiler and has_triton and repays)
