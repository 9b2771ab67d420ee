"""Writes an export beside its target, checks it against the checkpoint, and then moves it in."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError, check_choice
from ..files import replacing_folder
from ..modules.blocks import biased_head
from ..runs import build
from ..runs.raw_config import RawConfig
from ..runs.trained import TrainedModel
from .description import describe

#: The largest difference that passes, as a share of an output's range.
TOLERANCE = 2e-3


@torch.no_grad()
def export(
    run_dir: str | Path, output: Path, format: str, overrides: RawConfig
) -> tuple[str, float]:
    """Returns the format, and the largest difference from the checkpoint's outputs."""
    check_choice("format", format, ("auto", "native", "onnx"))
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists, and is not an empty folder. Choose another output.")
    on_cpu = {"accelerator": "cpu", "devices": 1, "num_nodes": 1}
    model = TrainedModel(run_dir, on_cpu, overrides=overrides, use="export")
    task, libraries = model.task, _libraries(model.task)
    format = next(iter(libraries), format) if format == "auto" else format
    if format not in libraries:
        raise UserError(f"This model has no {format} form. Choose format from: {list(libraries)}.")
    if format == "native":
        from .native import save_and_run
    else:
        from .onnx import save_and_run  # ONNX Runtime's import is slow, and the other needs none.

    preprocessor = build.build_preprocessor(model.config)
    preprocessor = preprocessor and preprocessor.with_stats(model.stats)
    torch.manual_seed(0)
    traced = task.example(preprocessor, 2, 11)
    probe = task.example(preprocessor, 3, 16)
    expected = task.portable(probe)
    if model.stats.get("target", {}).get("kind") == "regression" and hasattr(task, "target"):
        expected = {"logits": expected["logits"] * task.target.std + task.target.mean}
        _to_the_labels_units(task)

    with replacing_folder(output) as folder:
        found, signature = save_and_run(task, folder, traced, probe)
        difference = _difference(expected, found)
        if preprocessor:
            preprocessor.save(folder)
        describe(model, folder, libraries[format], signature)
    return format, difference


def _libraries(task: Any) -> dict[str, str]:
    """The task's formats, the best first, each with the library that loads it."""
    if not hasattr(task, "example"):
        raise UserError(f"Only a Task can be exported, and {type(task).__name__} is none.")
    libraries, network = {}, getattr(task.model, "network", None)
    if hasattr(network, "save_pretrained"):
        libraries["native"] = "transformers"
    elif hasattr(network, "pretrained_cfg"):
        libraries["native"] = "timm"
    return libraries | ({"onnx": "onnx"} if task.has_onnx else {})


def _to_the_labels_units(task: Any) -> None:
    """The model learnt standardised numbers. Its last layer can undo that."""
    if not (head := biased_head(task.model)):
        raise UserError("This model's last layer has no bias to carry the label's mean.")
    head.weight.mul_(task.target.std)
    head.bias.mul_(task.target.std).add_(task.target.mean)


def _difference(expected: dict[str, Tensor], found: dict[str, Tensor]) -> float:
    largest = 0.0
    for name, values in expected.items():
        values = values.double()
        scale = max(float(values.max() - values.min()), 1e-3 * float(values.abs().max()), 1e-6)
        errors = ((found[name] - values).abs() / scale).nan_to_num(torch.inf)
        if "scores" in expected and name != "scores":
            # Among ranked outputs, such as boxes, those of nearly equal score may change places.
            scores = expected["scores"]
            errors[((scores[:, None] - scores[..., None]).abs() < 1e-6).sum(2) > 1] = 0
            errors[:, -1] = 0  # whose rival may lie past the end
        largest = max(largest, float(errors.max()))
    if largest > TOLERANCE:
        raise UserError(
            f"The export's outputs differ from the checkpoint's by {largest:.2g} of their range, "
            "so nothing was written. Try the other format."
        )
    return largest
