"""A folder that transformers or timm loads by itself."""

import importlib
from pathlib import Path
from typing import Any

from torch import Tensor

PROBLEM_TYPES = {
    "classes": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


def save_and_run(
    task: Any, folder: Path, traced: dict[str, Tensor], probe: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The outputs on `probe` come from the saved files, which take the network's place."""
    target = task.stats.get("target", {})
    labels = (target["names"] or ["value"]) if target else task.stats.get("labels")
    if hasattr(task.model.network, "save_pretrained"):
        task.model.network = _through_transformers(task.model, folder, labels, target.get("kind"))
    else:
        task.model.network = _through_timm(task.model.network, folder, labels, task.stats["input"])
    return task.portable(probe), {}


def _through_timm(network: Any, folder: Path, labels: list[str], seen: dict[str, Any]) -> Any:
    timm = importlib.import_module("timm")  # which only projects with images have
    settings = {"input_size": (3, seen["size"], seen["size"]), "crop_pct": seen["crop"]}
    network.pretrained_cfg = dict(network.pretrained_cfg) | settings
    timm.models.save_for_hf(network, folder, {"label_names": labels}, safe_serialization=True)
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def _through_transformers(model: Any, folder: Path, labels: list[str], kind: str | None) -> Any:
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


def _merge_lora(network: Any) -> None:
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if hasattr(layer, "get_base_layer"):
                layer.merge()
                setattr(parent, name, layer.get_base_layer())
    vars(network).pop("peft_config", None)
