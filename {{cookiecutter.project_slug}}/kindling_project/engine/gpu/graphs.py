"""Replays a network's forward and backward passes as CUDA graphs, one pair for each shape.

On a small batch, a GPU waits for Python to launch its kernels one by one. A graph launches them
all at once. To autograd the pair is a single operation, so the loss, DDP, gradient accumulation
and the optimizer work as they always do. capture.py records a pair.
"""

import itertools
import operator
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..errors import UserError
from .capture import Capture, Recorder, Unfit

#: A shape is captured when it comes for this time. Many come once in an epoch, or never again.
SIGHTINGS = 2
MAX_GRAPHS = 24
#: The graphs are given up once the network has changed this often, as when layers are unfrozen.
MAX_CHANGES = 8


class _State:
    """Notices any change to a module's attributes, which a graph would go on ignoring."""

    def __init__(self, module: nn.Module) -> None:
        attributes = [vars(layer) for layer in module.modules()]
        tables = [value for own in attributes for value in own.values() if isinstance(value, dict)]
        self.views = [table.values() for table in attributes + tables]
        self.tensors = [*module.parameters(), *module.buffers()]
        self.values, self.places = self._read()

    def _read(self) -> tuple[list[object], list[tuple[int, bool]]]:
        places = [(tensor.data_ptr(), tensor.requires_grad) for tensor in self.tensors]
        return list(itertools.chain.from_iterable(self.views)), places

    def has_changed(self) -> bool:
        values, places = self._read()
        is_same = len(values) == len(self.values) and all(map(operator.is_, values, self.values))
        return not is_same or places != self.places


class Graphs:
    """Stands in for `function`, a method of `module`, and calls it whenever no graph would do.

    `objection` returns why the module cannot be captured as it is now, or None. If graphs are
    `required`, that is an error.
    """

    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        objection: Callable[[], str | None],
        required: bool,
    ) -> None:
        self.module = module
        self.function = function
        self.objection = objection
        self.required = required
        self.state: _State | None = None
        self.changes = 0
        self.replays = 0
        #: Why the latest capture was given up.
        self.reason: str | None = None
        #: The replay whose backward pass is still to come. All graphs share their memory.
        self.pending: Callable[[], object] = _nothing

    def __call__(self, *args: object, **kwargs: object) -> object:
        leaves, layout = tree_flatten((args, kwargs))
        capture = self._capture_for(leaves, layout) if self._may_replay(leaves) else None
        if capture is None:
            return self.function(*args, **kwargs)
        self.replays += 1
        outputs = _Replay.apply(self, capture, leaves, *self.recorder.parameters)
        return tree_unflatten(outputs, capture.output_layout)

    def _may_replay(self, leaves: list[object]) -> bool:
        if not (self.module.training and torch.is_grad_enabled()) or self.changes > MAX_CHANGES:
            return False
        return self.pending() is None and all(map(_is_plain_input, leaves))

    def _capture_for(self, leaves: list[Any], layout: Any) -> Capture | None:
        if self.state is None or self.state.has_changed():
            self._start_anew()
        if self.reason:
            return None
        shapes = [(x.shape, x.dtype, x.stride()) if isinstance(x, Tensor) else x for x in leaves]
        key = (layout, torch.is_autocast_enabled("cuda"), *shapes)
        if key not in self.captures:
            self.sightings[key] += 1
            if self.sightings[key] < SIGHTINGS or len(self.captures) >= MAX_GRAPHS:
                return None
            try:
                self.captures[key] = self.recorder.record(leaves, layout)
                assert self.state is not None
                if self.state.has_changed():
                    raise Unfit("it changes its own attributes as it runs")
            except Unfit as error:
                self._give_up(str(error))
                return None
        return self.captures[key]

    def _start_anew(self) -> None:
        self.changes += 1
        self.state = _State(self.module)
        self.captures: dict[object, Capture] = {}
        self.sightings: Counter[object] = Counter()
        self.recorder = Recorder(self.module, self.function, is_size_limited=not self.required)
        self.reason = None
        if self.changes > MAX_CHANGES:
            self._give_up("its attributes keep changing")
        elif reason := self.objection():
            self._give_up(reason)

    def _give_up(self, reason: str) -> None:
        if self.required:
            raise UserError(
                f"gpu.cuda_graphs=true cannot capture {type(self.module).__name__}, as {reason}. "
                "Set it to auto."
            )
        self.reason = reason
        self.captures = {}
        del self.recorder


def _nothing() -> None:
    return None


def _is_plain_input(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_cuda and not value.requires_grad
    return isinstance(value, int | float | str | None)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, graphs: Graphs, capture: Capture, leaves: list[object], *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        context.graphs, context.capture, context.parameters = graphs, capture, parameters
        graphs.pending = weakref.ref(context)
        return capture.forward(leaves)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if context.graphs.pending() is not context:
            raise UserError("A second backward pass of one step needs gpu.cuda_graphs=false.")
        context.graphs.pending = _nothing
        return None, None, None, *context.capture.backward(gradients, context.parameters)
