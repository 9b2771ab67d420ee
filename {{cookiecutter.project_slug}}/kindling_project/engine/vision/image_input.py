"""What a pretrained image model expects, from its timm config or its transformers processor."""

import json
from pathlib import Path

import transformers

from ..errors import UserError
from .pixels import InputSettings


def input_settings(folder: Path | None) -> InputSettings:
    """Returns the size, centre crop and normalisation that a model was trained with."""
    if folder is None:
        return {"size": 32, "crop": 1.0, "mean": [0.5] * 3, "std": [0.5] * 3}
    if timm := json.loads((folder / "config.json").read_bytes()).get("pretrained_cfg"):
        size, crop = timm["input_size"][-1], timm.get("crop_pct", 1.0)
        return {"size": size, "crop": crop, "mean": timm["mean"], "std": timm["std"]}
    processor = load_processor(folder).to_dict()
    resized = processor["size"].get("shortest_edge") or processor["size"]["height"]
    size = processor["crop_size"]["height"] if processor.get("do_center_crop") else resized
    crop = processor.get("crop_pct") or min(1.0, size / resized)
    if "height" in processor["size"] and size == resized:
        crop = None  # The processor squeezes the whole image into a square.
    mean, std = processor.get("image_mean"), processor.get("image_std")
    if not processor.get("do_normalize"):
        mean, std = [0.0] * 3, [1.0] * 3
    return {"size": size, "crop": crop, "mean": list(mean), "std": list(std)}


def has_processor(folder: Path | None) -> bool:
    return folder is not None and (folder / "preprocessor_config.json").exists()


def load_processor(folder: Path | None, **changes: object) -> "transformers.BaseImageProcessor":
    # The first use of this attribute takes a second, because transformers imports lazily.
    load = transformers.AutoImageProcessor.from_pretrained
    try:
        return load(folder, trust_remote_code=False, **changes)
    except (OSError, ValueError) as error:
        raise UserError(f"model.name: {folder} has no image processor: {error}") from error
