"""Records a function's forward and backward passes as CUDA graphs, and checks them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..seeding import cpu_generator_states, restore_cpu_generators

#: A larger step keeps the GPU busy without a graph, which would only hold on to its memory.
MAX_MEMORY_FRACTION = 1 / 8
#: How far the graphs' gradient may be from the eager one, as a fraction of its norm.
TOLERANCE = 0.02


class Unfit(Exception):
    """Says why a function is not captured, in a clause that starts with "it" or "its"."""


@dataclass
class Capture:
    """The two graphs for one shape of input, and the tensors that they read and write."""

    forward_graph: torch.cuda.CUDAGraph
    backward_graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]
    output_layout: Any
    output_gradients: list[Tensor]
    #: A gradient for each parameter, or None for one that is unused. All captures share these.
    gradients: list[Tensor | None]

    def forward(self, leaves: Sequence[object]) -> tuple[Tensor, ...]:
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        for static, tensor in zip(self.inputs, tensors, strict=True):
            static.copy_(tensor)
        self.forward_graph.replay()
        return tuple(output.clone() for output in self.outputs)

    def backward(
        self, output_gradients: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> list[Tensor | None]:
        _move_out_of_the_way(parameters, self.gradients)
        for static, gradient in zip(self.output_gradients, output_gradients, strict=True):
            static.copy_(gradient)
        self.backward_graph.replay()
        return [None if own is None else own.detach() for own in self.gradients]


class Recorder:
    """Captures `function`, a method of `module`, without any effect on the run's results."""

    def __init__(
        self, module: nn.Module, function: Callable[..., Any], is_size_limited: bool
    ) -> None:
        self.module = module
        self.function = function
        self.is_size_limited = is_size_limited
        self.parameters = [each for each in module.parameters() if each.requires_grad]
        self.gradients: dict[int, Tensor] = {}
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()

    def record(self, leaves: list[Any], layout: Any) -> Capture:
        leaves = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(leaves, layout)
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_mixed = torch.is_autocast_enabled("cuda")
        shared = list(map(self.gradients.get, range(len(self.parameters))))
        _move_out_of_the_way(self.parameters, shared)

        def run() -> tuple[list[Tensor], Any]:
            # With its cache, autocast would leave the casts of the weights out of the graph.
            with torch.autocast("cuda", enabled=is_mixed, cache_enabled=False):
                return tree_flatten(self.function(*args, **kwargs))

        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), torch.autocast("cuda", enabled=False):
            with _undone(self.module), self._stand_ins() as weights:
                output_gradients, expected = self._rehearse(run, weights)
            with _undone(self.module), self._stand_ins() as weights:
                capture = self._capture(run, weights, inputs, output_gradients, expected)
                capture.forward_graph.replay()
                capture.backward_graph.replay()
                _compare(capture.gradients, expected)
        torch.cuda.current_stream().wait_stream(self.stream)
        return capture

    def _rehearse(
        self, run: Callable[[], tuple[list[Tensor], Any]], weights: list[nn.Parameter]
    ) -> tuple[list[Tensor], Sequence[Tensor | None]]:
        """Runs both passes as usual. Returns made-up gradients of the outputs, and the weights'."""
        if not weights:
            raise Unfit("it has nothing to train")
        # The gradients exist three times over while they are compared.
        self._check_size(gradient_bytes := 3 * sum(weight.nbytes for weight in weights))
        before, generators = torch.cuda.memory_allocated(), cpu_generator_states()
        with _refusing_to_wait():
            outputs, _layout = run()
            self._check_size(gradient_bytes + torch.cuda.memory_allocated() - before)
            if not all(isinstance(each, Tensor) and each.requires_grad for each in outputs):
                raise Unfit("it returns something that has no gradient")
            # They are small, as float16 would overflow on the way back.
            output_gradients = [torch.randn_like(output) / 1024 for output in outputs]
            gradients = torch.autograd.grad(outputs, weights, output_gradients, allow_unused=True)
        if generators != cpu_generator_states():
            raise Unfit("it draws random numbers on the CPU")
        return output_gradients, gradients

    def _check_size(self, size: int) -> None:
        memory = torch.cuda.get_device_properties(self.stream.device).total_memory
        if self.is_size_limited and size > MAX_MEMORY_FRACTION * memory:
            raise Unfit("its steps are large enough to keep the GPU busy")

    def _capture(
        self,
        run: Callable[[], tuple[list[Tensor], Any]],
        weights: list[nn.Parameter],
        inputs: list[Tensor],
        output_gradients: list[Tensor],
        expected: Sequence[Tensor | None],
    ) -> Capture:
        used = [number for number, gradient in enumerate(expected) if gradient is not None]
        for number in set(used) - self.gradients.keys():
            self.gradients[number] = torch.empty_like(weights[number])
        forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # Other threads, such as the loader's, may go on using the GPU in the meantime.
        with torch.cuda.graph(forward, self.pool, self.stream, "thread_local"):
            outputs, layout = run()
        with torch.cuda.graph(backward, self.pool, self.stream, "thread_local"):
            found = torch.autograd.grad(outputs, [weights[n] for n in used], output_gradients)
            torch._foreach_copy_([self.gradients[number] for number in used], found)
        gradients = [None if e is None else self.gradients[n] for n, e in enumerate(expected)]
        outputs = [output.detach() for output in outputs]
        return Capture(forward, backward, inputs, outputs, layout, output_gradients, gradients)

    @contextmanager
    def _stand_ins(self) -> Iterator[list[nn.Parameter]]:
        """Gives the module new parameters that share the memory of its own.

        Autograd ties a parameter to the stream of its first use, which a capture may not touch.
        """
        stand_ins = {own: nn.Parameter(own.detach()) for own in self.parameters}
        tables: list[dict[str, Any]] = [layer._parameters for layer in self.module.modules()]
        originals = list(map(dict, tables))
        for table in tables:
            table.update({name: stand_ins.get(own, own) for name, own in table.items()})
        try:
            yield list(stand_ins.values())
        finally:
            for table, original in zip(tables, originals, strict=True):
                table.update(original)


def _move_out_of_the_way(parameters: Sequence[Tensor], shared: Sequence[Tensor | None]) -> None:
    """Call this before a backward graph overwrites the gradients that all captures share.

    Autograd adopts those tensors as `.grad` without a copy. Under accumulation, they still hold the
    gradient of an earlier micro-batch.
    """
    for parameter, own in zip(parameters, shared, strict=True):
        current = parameter.grad
        if current is not None and own is not None and current.data_ptr() == own.data_ptr():
            parameter.grad = current.clone()


def _compare(gradients: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> None:
    found, wanted = ([g for g in each if g is not None] for each in (gradients, expected))
    norm = torch.nn.utils.get_total_norm(wanted)
    torch._foreach_sub_(wanted, found)
    if not torch.nn.utils.get_total_norm(wanted) <= TOLERANCE * norm:
        raise Unfit("its graph gives other gradients than it does")


@contextmanager
def _undone(module: nn.Module) -> Iterator[None]:
    """Restores the random generators and the buffers, such as BatchNorm's statistics."""
    buffers = {buffer: buffer.clone() for buffer in module.buffers()}
    on_cpu, on_gpu = cpu_generator_states(), torch.cuda.get_rng_state()
    try:
        yield
    finally:
        restore_cpu_generators(on_cpu)
        torch.cuda.set_rng_state(on_gpu)
        for buffer, saved in buffers.items():
            buffer.data.copy_(saved)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Finds code that reads a value from the GPU. It would spoil a capture beyond recovery."""
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype.
        usual = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        raise Unfit("it waits for a value from the GPU") from error
    finally:
        torch.cuda.set_sync_debug_mode(usual)
