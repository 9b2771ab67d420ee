"""Writes an export beside its target, checks it against the checkpoint, and then moves it in."""

import importlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.cells import MISSING
from ..errors import UserError, check_choice
from ..files import read_json, write_json, writing
from ..reports.pages import write_page
from ..runs import build
from ..runs.trained import TrainedModel
from . import native

#: The largest difference that passes, as a share of an output's range.
TOLERANCE = 2e-3


@torch.no_grad()
def export(run_dir: str | Path, output: Path, format: str) -> tuple[str, float]:
    """Returns the format, and the largest difference from the checkpoint's outputs."""
    check_choice("format", format, ("auto", "native", "onnx"))
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists, and is not an empty folder. Choose another output.")
    model = TrainedModel(run_dir, {"accelerator": "cpu", "devices": 1, "num_nodes": 1})
    task = model.task
    if not hasattr(task, "example"):
        raise UserError(f"Only a Task can be exported, and {type(task).__name__} is none.")
    formats = ["native"] * bool(native.library(task)) + ["onnx"] * task.has_onnx
    format = formats[0] if format == "auto" and formats else format
    if format not in formats:
        raise UserError(f"This model has no {format} form. Choose format from: {formats}.")
    preprocessor = build.datamodule(model.config, model.stats).preprocessor
    torch.manual_seed(0)
    traced, probe = (task.example(preprocessor, *sizes) for sizes in ((2, 11), (3, 16)))
    expected = task.portable(probe)
    if getattr(getattr(task, "target", None), "kind", None) == "regression":
        expected = {"logits": expected["logits"] * task.target.std + task.target.mean}
        _to_the_labels_units(task)
    with writing(output):
        output.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", output.absolute().parent) as scratch:
            (folder := Path(scratch, "export")).mkdir()
            if format == "onnx":
                graph = importlib.import_module(".graph", __package__)  # not in every project
                found, signature = graph.save_and_run(task, folder, traced, probe)
            else:
                found, signature = native.save_and_run(task, folder, probe), {}
            difference = _difference(expected, found)
            native.save_processor(preprocessor, model.stats, folder, format == "native")
            _describe(
                model, folder, native.library(task) if format == "native" else "onnx", signature
            )
            if output.exists():
                output.rmdir()
            folder.rename(output)
    return format, difference


def _to_the_labels_units(task: Any) -> None:
    """The model learnt standardised numbers. Its last layer can undo that."""
    head = [layer for layer in task.model.modules() if isinstance(layer, nn.Linear)][-1]
    if head.bias is None:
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


def _describe(model: TrainedModel, folder: Path, library: str | None, signature: Any) -> None:
    """The settings, the code that applies them, and the model card."""
    sections = (model.config["preprocessor"] or {}) | model.config["task"]
    settings = {k: v for k, v in sections.items() if not k.endswith(("name", "_target_"))}
    settings |= {k: v for k, v in model.stats.items() if k not in ("notes", "habits")}
    write_json(folder / "preprocessing.json", settings | {"missing": MISSING})
    usage = Path(__file__).parent / "usage"
    own = (usage / f"{kind.__module__.rpartition('.')[2]}.py" for kind in type(model.task).__mro__)
    if script := next(filter(Path.exists, own), None):
        (folder / "usage").mkdir()
        shutil.copyfile(script, folder / "usage/__init__.py")
        for name in re.findall(r"^from \.(\w+) import", script.read_text("utf-8"), re.MULTILINE):
            shutil.copyfile(usage / f"{name}.py", folder / f"usage/{name}.py")
    config, scores = model.run.config, model.run.path / "metrics.json"
    base = str((config["model"] or {}).get("name") or "")
    write_page(
        folder / "README.md",
        "model_card.md",
        experiment=config["experiment"],
        library=library,
        base=base
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", base) and config["model"].get("pretrained")
        else None,
        scores=read_json(scores) if scores.exists() else {},
        signature=signature,
        usage=script and re.findall(r'^"""(.*?)"""', script.read_text("utf-8"), re.DOTALL)[0],
        versions=model.run.record["versions"],
    )
