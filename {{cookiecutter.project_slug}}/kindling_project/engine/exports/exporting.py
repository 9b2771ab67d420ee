"""Writes an export to a temporary folder, checks it against the checkpoint, and moves it in."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError, check_choice
from ..files import replacing_folder
from ..modules.blocks import biased_head
from ..modules.task import BaseTask
from ..preprocessing.targets import Target
from ..runs import build
from ..runs.raw_config import RawConfig
from ..runs.trained import TrainedModel
from . import adapters
from .description import describe
from .native import name_labels

#: An export may differ from the checkpoint by this fraction of an output's range.
TOLERANCE = 2e-3


@torch.no_grad()
def export(
    run_dir: str | Path, output: Path, format: str, overrides: RawConfig
) -> tuple[str, float]:
    """Returns the format, and the largest difference from the checkpoint's outputs."""
    check_choice("format", format, ("auto", "native", "onnx", "adapter"))
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists, and is not an empty folder. Choose another output.")
    on_cpu = {"accelerator": "cpu", "devices": 1, "num_nodes": 1}
    model = TrainedModel(
        run_dir, on_cpu, False, overrides, use="export", checkpoint=overrides.get("checkpoint")
    )
    task = model.task
    libraries = _libraries(task)
    if format == "auto" and libraries:
        format = next(iter(libraries))
    if format not in libraries:
        raise UserError(f"This model has no {format} form. Choose format from: {list(libraries)}.")
    if format == "onnx":
        from .onnx import save_and_run  # ONNX Runtime is slow to import, so only ONNX does it.
    else:
        from .native import save_and_run

    preprocessor = build.build_preprocessor(model.config)
    preprocessor = preprocessor and preprocessor.with_stats(model.stats)
    torch.manual_seed(0)
    # The export is traced on one input, and checked on another of different sizes.
    traced = task.example(preprocessor, 2, 11)
    probe = task.example(preprocessor, 3, 16)
    expected = task.portable(probe)
    if model.stats.get("target", {}).get("kind") == "regression" and hasattr(task, "target"):
        expected = {"logits": expected["logits"] * task.target.std + task.target.mean}
        _unstandardise_head(task.model, task.target)

    rounding = 0.0
    if adapters.has_adapters(task) and format != "adapter":
        adapters.merge(task.model.network)
        _difference(expected, task.portable(probe))
        if format == "native":
            adapters.round_to_stored_type(task.model.network)
            exact, expected = expected, task.portable(probe)
            rounding = _difference(exact, expected, tolerance=math.inf)

    with replacing_folder(output) as folder:
        signature: dict[str, Any] = {}
        if format == "adapter":
            name_labels(task)
            base = model.run.record["base_model"], model.config.model.get("base_weights")
            actual = adapters.save_and_run(task, folder, *base, probe)
        else:
            actual, signature = save_and_run(task, folder, traced, probe)
        difference = max(rounding, _difference(expected, actual))
        if preprocessor:
            preprocessor.save(folder)
        describe(model, folder, libraries[format], signature)
    return format, difference


def _libraries(task: BaseTask) -> dict[str, str]:
    """Returns the task's formats, the best first, each with the library that loads it."""
    if not hasattr(task, "example"):
        raise UserError(f"Only a Task can be exported, and {type(task).__name__} is not one.")
    libraries = {}
    network = getattr(task.model, "network", None)
    if hasattr(network, "save_pretrained"):
        libraries["native"] = "transformers"
    elif hasattr(network, "pretrained_cfg"):
        libraries["native"] = "timm"
    if hasattr(network, "base_weights"):
        libraries["adapter"] = "peft"
    if task.has_onnx:
        libraries["onnx"] = "onnx"
    return libraries


def _unstandardise_head(model: nn.Module, target: Target) -> None:
    """Rescales the last layer, which learnt standardised labels, to give the labels' own units."""
    head = biased_head(model)
    if not head:
        raise UserError("This model's last layer has no bias, so it cannot add the label's mean.")
    head.weight.mul_(target.std)
    head.bias.mul_(target.std).add_(target.mean)


def _difference(
    expected: dict[str, Tensor], actual: dict[str, Tensor], tolerance: float = TOLERANCE
) -> float:
    """Returns the largest difference, relative to its output's range. Raises above `tolerance`."""
    largest = 0.0
    for name, values in expected.items():
        values = values.double()
        scale = max(float(values.max() - values.min()), 1e-3 * float(values.abs().max()), 1e-6)
        errors = ((actual[name] - values).abs() / scale).nan_to_num(torch.inf)
        if "scores" in expected and name != "scores":
            # Among ranked outputs, such as boxes, those of nearly equal score may change places.
            scores = expected["scores"]
            is_tied = ((scores[:, None] - scores[..., None]).abs() < 1e-6).sum(2) > 1
            errors[is_tied] = 0
            errors[:, -1] = 0  # The last item may be tied with one that was cut off.
        largest = max(largest, float(errors.max()))
    if largest > tolerance:
        raise UserError(
            f"The export's outputs differ from the checkpoint's by {largest:.2g} of their range, "
            "so nothing was written. Try the other format."
        )
    return largest
