"""Exports a task's `portable` method as an ONNX graph."""

import logging
import warnings
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn

from ..errors import UserError
from ..modules.task import BaseTask


class _Portable(nn.Module):
    """Wraps a task's `portable` method as a module that takes and returns positional tensors."""

    def __init__(self, task: BaseTask, names: list[str]) -> None:
        super().__init__()
        self.model = task.model
        self.call = task.portable
        self.names = names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.call(dict(zip(self.names, inputs, strict=True))).values())


def save_and_run(
    task: BaseTask, folder: Path, traced: dict[str, Tensor], probe: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Saves model.onnx. Returns ONNX Runtime's outputs on `probe`, and the graph's signature."""
    path = folder / "model.onnx"
    outputs = list(task.portable(traced))
    dynamic_axes = tuple(_dynamic_axes(tensor, probe[name]) for name, tensor in traced.items())
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Portable(task, list(traced)).eval(),
                tuple(traced.values()),
                input_names=list(traced),
                output_names=outputs,
                dynamic_shapes=(dynamic_axes,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"torch cannot turn this model into ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, which would reveal local paths.
    program.save(path)

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = {item.name: probe[item.name].numpy() for item in session.get_inputs()}
    results = session.run(outputs, inputs)
    inputs_and_outputs = [*session.get_inputs(), *session.get_outputs()]
    signature = {item.name: f"{item.type} {item.shape}" for item in inputs_and_outputs}
    return dict(zip(outputs, map(torch.from_numpy, results), strict=True)), signature


def _dynamic_axes(traced: Tensor, probe: Tensor) -> dict[int, str]:
    """Names the axes whose sizes differ between two examples. The graph leaves those sizes free."""
    return {
        axis: "rows" if axis == 0 else "length"
        for axis, size in enumerate(traced.shape)
        if size != probe.shape[axis]
    }
