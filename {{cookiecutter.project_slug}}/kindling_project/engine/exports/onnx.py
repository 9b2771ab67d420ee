"""A task's `portable` method as an ONNX graph."""

import logging
import warnings
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

from ..errors import UserError


class _Portable(nn.Module):
    def __init__(self, task: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.call, self.names = task.model, task.portable, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.call(dict(zip(self.names, inputs, strict=True))).values())


def save_and_run(
    task: Any, folder: Path, traced: dict[str, Tensor], probe: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """ONNX Runtime's outputs on `probe`, and the graph's signature. Sizes that differ stay free."""
    path = folder / "model.onnx"
    outputs = list(task.portable(traced))
    free = tuple(
        {
            axis: "length" if axis else "rows"
            for axis, size in enumerate(own.shape)
            if size != probe[name].shape[axis]
        }
        for name, own in traced.items()
    )
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                _Portable(task, list(traced)).eval(),
                tuple(traced.values()),
                input_names=list(traced),
                output_names=outputs,
                dynamic_shapes=(free,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"torch cannot turn this model into ONNX: {cause}") from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    found = session.run(
        outputs, {item.name: probe[item.name].numpy() for item in session.get_inputs()}
    )
    ends = [*session.get_inputs(), *session.get_outputs()]
    signature = {item.name: f"{item.type} {item.shape}" for item in ends}
    return dict(zip(outputs, map(torch.from_numpy, found), strict=True)), signature
