"""Exports a model as a folder that transformers or timm loads by itself."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..modules.task import BaseTask
from ..preprocessing.rows import Stats

if TYPE_CHECKING:  # A project may not have transformers.
    from transformers import PreTrainedModel

PROBLEM_TYPES = {
    "classes": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


def save_and_run(
    task: BaseTask, folder: Path, traced: dict[str, Tensor], probe: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Saves the network, reloads it into the task, and returns its outputs on `probe`.

    The second result is the signature, which is empty because only ONNX has one.
    """
    target = task.stats.get("target", {})
    labels = task.stats.get("labels")
    if target:
        labels = target["names"] or ["value"]
    if hasattr(task.model.network, "save_pretrained"):
        task.model.network = _through_transformers(task.model, folder, labels, target.get("kind"))
    else:
        task.model.network = _through_timm(task.model.network, folder, labels, task.stats["input"])
    return task.portable(probe), {}


def _through_timm(network: Any, folder: Path, labels: list[str] | None, image: Stats) -> nn.Module:
    """Saves a timm network with the `image` size and crop that it was trained on. Reloads it."""
    timm = importlib.import_module("timm")  # Only projects with images have it.
    settings = {"input_size": (3, image["size"], image["size"]), "crop_pct": image["crop"]}
    network.pretrained_cfg = dict(network.pretrained_cfg) | settings
    timm.models.save_for_hf(network, folder, {"label_names": labels}, safe_serialization=True)
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def _through_transformers(
    model: Any, folder: Path, labels: list[str] | None, kind: str | None
) -> "PreTrainedModel":
    """Saves a model's transformers network with its labels, and reloads it."""
    network = model.network
    _merge_lora(network)
    if labels:
        network.config.id2label = dict(enumerate(labels))
        network.config.label2id = {name: index for index, name in enumerate(labels)}
    if kind:
        network.config.problem_type = PROBLEM_TYPES[kind]
    if hasattr(model, "set_up_generation"):
        model.set_up_generation()
    network.save_pretrained(folder)
    return type(network).from_pretrained(folder)


def _merge_lora(network: "PreTrainedModel") -> None:
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if hasattr(layer, "get_base_layer"):
                layer.merge()
                setattr(parent, name, layer.get_base_layer())
    vars(network).pop("peft_config", None)
