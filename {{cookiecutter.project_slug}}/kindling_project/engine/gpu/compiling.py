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

#: T5 has this many kinds of block, and each is compiled by itself.
MAX_KINDS = 4
#: The lengths of texts and recordings vary, so they are compiled for any length at once.
INPUTS_OF_ANY_LENGTH = ("input_ids", "input_values")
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
    for network in networks(model) or [model]:
        dynamic = getattr(network, "main_input_name", None) in INPUTS_OF_ANY_LENGTH or None
        repeated = _repeated_blocks(network) if network is not model else []
        for part in repeated or [network]:
            # Blocks share their compiled code, which would not notice the hooks of one of them.
            if not (repeated and hooks_inside(part)):
                part.forward = CompiledInTraining(part, "forward", dynamic)
    for name in getattr(model, "compiled_methods", ()):
        setattr(model, name, CompiledInTraining(model, name, dynamic=True))


def _repeated_blocks(network: nn.Module) -> list[nn.Module]:
    """Returns a transformer's blocks. A convolutional network's are unlike, and it gets none."""
    layers = [block for block in blocks(network) if not _has_convolution(block)]
    counts = Counter(map(type, layers))
    repeated = [block for block in layers if counts[type(block)] > 1]
    is_most = 2 * sum(map(computing_size, repeated)) > sum(map(computing_size, blocks(network)))
    widths = {tuple(p.shape for p in block.parameters()) for block in repeated}
    return repeated if is_most and len(widths) <= MAX_KINDS else []


def _has_convolution(block: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv1d | nn.Conv2d) for layer in block.modules())


def is_worth_it(model: nn.Module, steps: float) -> bool:
    """Decides `task.compile=auto` on a GPU. Compiling needs Triton and a C compiler."""
    has_compiler = "CC" in os.environ or any(map(shutil.which, ("gcc", "clang")))
    has_triton = importlib.util.find_spec("triton") and torch.cuda.get_device_capability() >= (8, 0)
    size = computing_size(model)
    repays = any(size >= least and steps >= needed for least, needed in STEPS_TO_REPAY)
    return bool(has_compiler and has_triton and repays)
