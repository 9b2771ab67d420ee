"""Exports a model as a folder that transformers or timm loads by itself."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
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
    if hasattr(task.model.network, "save_pretrained"):
        task.model.network = _through_transformers(task, folder)
    else:
        task.model.network = _through_timm(
            task.model.network, folder, _labels(task), task.stats["input"]
        )
    return task.portable(probe), {}


def _labels(task: BaseTask) -> list[str] | None:
    target = task.stats.get("target")
    return (target["names"] or ["value"]) if target else task.stats.get("labels")


def _through_timm(network: Any, folder: Path, labels: list[str] | None, image: Stats) -> nn.Module:
    """Saves a timm network with the `image` size and crop that it was trained on. Reloads it."""
    timm = importlib.import_module("timm")  # Only projects with images have it.
    settings = {"input_size": (3, image["size"], image["size"]), "crop_pct": image["crop"]}
    network.pretrained_cfg = dict(network.pretrained_cfg) | settings
    timm.models.save_for_hf(network, folder, {"label_names": labels}, safe_serialization=True)
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def name_labels(task: BaseTask) -> None:
    """Puts the labels and their kind into a transformers network's config."""
    config = task.model.network.config
    if labels := _labels(task):
        config.id2label = dict(enumerate(labels))
        config.label2id = {name: index for index, name in enumerate(labels)}
    if kind := task.stats.get("target", {}).get("kind"):
        config.problem_type = PROBLEM_TYPES[kind]


def _through_transformers(task: BaseTask, folder: Path) -> "PreTrainedModel":
    """Saves a task's transformers network with its labels, and reloads it."""
    network = task.model.network
    name_labels(task)
    if hasattr(task.model, "set_up_generation"):
        task.model.set_up_generation()
    for parameter in network.parameters():
        parameter.data = parameter.data.to(getattr(network, "stored_dtype", parameter.dtype))
    network.save_pretrained(folder)
    return type(network).from_pretrained(folder, dtype=torch.float32, use_kernels=False)
