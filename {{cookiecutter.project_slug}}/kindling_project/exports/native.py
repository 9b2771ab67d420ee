"""A folder that transformers or timm loads by itself."""

import importlib
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor


def library(task: Any) -> str | None:
    network = getattr(task.model, "network", None)
    if hasattr(network, "save_pretrained"):
        return "transformers"
    return "timm" if hasattr(network, "pretrained_cfg") else None


def save_and_run(task: Any, folder: Path, probe: dict[str, Tensor]) -> dict[str, Tensor]:
    """The outputs come from the saved files, which take the network's place in the task."""
    network, target = task.model.network, task.stats.get("target", {})
    labels = (target["names"] or ["value"]) if target else task.stats.get("labels")
    if library(task) == "timm":
        timm, seen = importlib.import_module("timm"), task.stats["input"]
        settings = {"input_size": (3, seen["size"], seen["size"]), "crop_pct": seen["crop"]}
        network.pretrained_cfg = dict(network.pretrained_cfg) | settings
        timm.models.save_for_hf(network, folder, {"label_names": labels}, safe_serialization=True)
        task.model.network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        return task.portable(probe)
    _merge_lora(network)
    if labels:
        network.config.id2label = dict(enumerate(labels))
        network.config.label2id = {name: index for index, name in enumerate(labels)}
    if target:
        kinds = {
            "classes": "single_label_classification",
            "multi_label": "multi_label_classification",
        }
        network.config.problem_type = kinds.get(target["kind"], "regression")
    if hasattr(task.model, "set_up_writing"):
        task.model.set_up_writing()
    network.save_pretrained(folder)
    task.model.network = type(network).from_pretrained(folder)
    return task.portable(probe)


def _merge_lora(network: Any) -> None:
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if hasattr(layer, "get_base_layer"):
                layer.merge()
                setattr(parent, name, layer.get_base_layer())
    vars(network).pop("peft_config", None)


def save_processor(preprocessor: Any, stats: dict[str, Any], folder: Path, images: bool) -> None:
    """The tokenizer, feature extractor or image processor, set to the sizes of training."""
    if tokenizer := getattr(getattr(preprocessor, "texts", preprocessor), "tokenizer", None):
        tokenizer.model_max_length = stats["max_length"]
        tokenizer.save_pretrained(folder)
    elif extractor := getattr(preprocessor, "extractor", None):
        extractor.save_pretrained(folder)
    elif images and (preprocessor.folder / "preprocessor_config.json").exists():
        load, options = (
            transformers.AutoImageProcessor.from_pretrained,
            {"trust_remote_code": False},
        )
        own, sizes = load(preprocessor.folder, **options).to_dict(), dict[str, Any]()
        if "canvas" in stats:
            sizes["size"] = dict(zip(("max_width", "max_height"), stats["canvas"], strict=True))
        else:
            given = {key: own[key] for key in ("size", "crop_size") if own.get(key)}
            scale = stats["input"]["size"] / min(min(side.values()) for side in given.values())
            sizes = {
                key: {k: round(v * scale) for k, v in side.items()} for key, side in given.items()
            }
        load(preprocessor.folder, **options, **sizes).save_pretrained(folder)
