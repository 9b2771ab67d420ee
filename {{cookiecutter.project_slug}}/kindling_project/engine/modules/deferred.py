"""Leaves the large weights of a model's blocks in their files, so that no process holds them all.

A deferred parameter has its shape and no memory. Its `source` gives any rows of its value. If the
model runs before it is sharded, each block borrows its weights for the time of its forward pass.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import update_wrapper
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .blocks import blocks

#: What becomes of the model that is being built. With "replaced", a checkpoint has its weights.
Purpose = Literal["whole", "sharded", "replaced"]
purpose: ContextVar[Purpose] = ContextVar("purpose", default="whole")


class Source(Protocol):
    """A tensor that is mapped from a file, or anything else that can be sliced by rows."""

    def __getitem__(self, rows: slice, /) -> Tensor: ...


@contextmanager
def building(value: Purpose) -> Iterator[None]:
    token = purpose.set(value)
    try:
        yield
    finally:
        purpose.reset(token)


def source_of(parameter: Tensor) -> Source | None:
    return getattr(parameter, "source", None)


def defer(parameter: nn.Parameter, source: Source, shape: tuple[int, ...] | None = None) -> None:
    """Frees a parameter's memory. Code that reads it anyway gets NaN, and cannot write to it."""
    parameter.source = source  # type: ignore[attr-defined]
    parameter.data = torch.tensor(torch.nan).expand(parameter.shape if shape is None else shape)


def deferrable(model: nn.Module) -> list[nn.Parameter]:
    """Returns the matrices that only one block uses. Each block then borrows those deferred."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    parameters = []
    for block in blocks(model):
        parameters += [p for p in block.parameters() if p.ndim > 1 and uses[p] == 1]
        if "_borrowing" not in vars(block):
            block.forward = block._borrowing = _Borrowing(block)  # type: ignore[assignment]
    return [parameter for parameter in parameters if parameter.is_floating_point()]


def stop_borrowing(model: nn.Module) -> None:
    for block in model.modules():
        borrowing = vars(block).pop("_borrowing", None)
        if borrowing and vars(block)["forward"] == borrowing:
            block.forward = borrowing.forward
            if getattr(borrowing.forward, "__self__", None) is block:
                del block.forward


class _Borrowing:
    """Takes the place of a block's `forward`."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block
        forward = block.forward
        update_wrapper(self, forward)
        self.forward = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        borrowed = [p for p in self.block.parameters() if source_of(p) is not None]
        if not borrowed:
            return self.forward(*args, **kwargs)
        if torch.is_grad_enabled():  # Autograd would otherwise keep every block's weights.
            return checkpoint(self._run, borrowed, args, kwargs, use_reentrant=False)
        return self._run(borrowed, args, kwargs)

    def _run(self, borrowed: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stand_ins = [parameter.data for parameter in borrowed]
        try:
            with torch.inference_mode(False):
                for parameter in borrowed:
                    value = parameter.source[:].to(parameter.device, parameter.dtype)
                    parameter.data = value.contiguous()
            return self.forward(*args, **kwargs)
        finally:
            for parameter, stand_in in zip(borrowed, stand_ins, strict=True):
                parameter.data = stand_in


def whole(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the values of a state dict that are still in shards. Tied weights stay one tensor."""
    read: dict[int, Tensor] = {}
    result = weights.copy()  # type: ignore[attr-defined]
    for name, value in weights.items():
        if hasattr(value, "shape") and not isinstance(value, Tensor):
            if id(value) not in read:
                read[id(value)] = value[:]
            result[name] = read[id(value)]
    return result


def load_later(module: nn.Module, weights: Mapping[str, Any], strict: bool) -> list[str]:
    """Loads a state dict, with the blocks' matrices deferred. Returns the names that it lacks."""
    large = set(deferrable(module))
    rest = weights.copy()  # type: ignore[attr-defined]
    for name, parameter in module.named_parameters():
        if parameter in large and name in rest and rest[name].shape == parameter.shape:
            defer(parameter, rest.pop(name))
            parameter.is_replaced = True  # type: ignore[attr-defined]
    result = module.load_state_dict(whole(rest), strict=False)
    missing = [name for name in result.missing_keys if name not in weights]
    if strict and (missing or result.unexpected_keys):
        raise RuntimeError(f"The checkpoint lacks {missing}, and has {result.unexpected_keys}.")
    return missing
