"""An image to classes, several labels or a number.

Each image is decoded once, at a little over the model's size. A batch is cropped from that cache,
and stays uint8 until it is on the device.
"""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import torch
import xxhash
from torch import Tensor, nn
from transformers import AutoImageProcessor

from ..data import images
from ..data.preprocessor import Preprocessor, Stats
from ..data.rows import Rows, list_column
from ..data.torch_dataset import seed_globals
from ..errors import UserError
from .supervised import Supervised


def input_settings(folder: Path | None) -> dict[str, Any]:
    """The size, centre crop and normalisation that a model was trained with."""
    if folder is None:
        return {"size": 32, "crop": 1.0, "mean": [0.5] * 3, "std": [0.5] * 3}
    if timm := json.loads((folder / "config.json").read_bytes()).get("pretrained_cfg"):
        size, crop = timm["input_size"][-1], timm.get("crop_pct", 1.0)
        return {"size": size, "crop": crop, "mean": timm["mean"], "std": timm["std"]}
    try:
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False).to_dict()
    except (OSError, ValueError) as error:
        raise UserError(f"model.name: {folder} has no image processor: {error}") from error
    resized = processor["size"].get("shortest_edge") or processor["size"]["height"]
    size = processor["crop_size"]["height"] if processor.get("do_center_crop") else resized
    crop = processor.get("crop_pct") or min(1.0, size / resized)
    if "height" in processor["size"] and size == resized:
        crop = None  # it squeezes the whole image into a square
    mean, std = processor.get("image_mean"), processor.get("image_std")
    if not processor.get("do_normalize"):
        mean, std = [0.0] * 3, [1.0] * 3
    return {"size": size, "crop": crop, "mean": list(mean), "std": list(std)}


class ImagePreprocessor(Preprocessor):
    """The arguments are explained in configs/experiment/image_classification.yaml."""

    roles = ("image", "label")
    file_roles = {"image": images.SUFFIXES}  # noqa: RUF012
    has_target = True
    encode_rows = 64

    def __init__(
        self,
        name: Path | None = None,
        size: int | None = None,
        decoded_cache_gb: float = 16,
        crop_area: float = 1.0,
        stretch: float = 1.0,
        flip: float = 0.0,
        transforms: Sequence[Callable[[Tensor], Tensor]] = (),
    ) -> None:
        if not (0 < crop_area <= 1 <= stretch and 0 <= flip <= 1):
            raise UserError(
                "preprocessor: crop_area and flip go from 0 to 1; stretch is 1 or more."
            )
        self.folder, self.decoded_cache_gb = name, decoded_cache_gb
        self.input = input_settings(name) | ({"size": size} if size else {})
        self.short_side = round(self.input["size"] / min(self.input["crop"] or 1, 0.875))
        self.crop_area, self.stretch, self.flip, self.transforms = (
            crop_area,
            stretch,
            flip,
            transforms,
        )

    def cache_key(self) -> object:
        return self.input, self.decoded_cache_gb

    def survey(self, rows: pa.Table) -> Stats:
        # A set limit, and not the machine's memory: the result must not depend on the machine.
        gigabytes = len(rows) * self.short_side**2 * 4 / 1e9  # 3 channels, sides as 4 to 3
        sample = (rows["image"][row].as_py() for row in range(0, len(rows), 1 + len(rows) // 100))
        as_jpeg = gigabytes > self.decoded_cache_gb
        return {"input": self.input, "jpeg": as_jpeg, "levels": images.find_levels(sample)}

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        cv2.setNumThreads(0)  # images are small, and its thread pool does not survive a fork
        decoded, reasons = [], []
        for file in rows["image"].to_pylist():
            try:
                pixels, reason = images.decode(file, self.short_side, self.stats["levels"]), None
            except images.DECODE_ERRORS as error:
                cause = re.sub(r" <_io.BytesIO.*", "", str(error))
                pixels, reason = np.zeros((1, 1, 3), np.uint8), f"unreadable image: {cause}"
            decoded.append(pixels)
            reasons.append(reason)
        return {
            "pixels": list_column([images.store(p, self.stats["jpeg"]) for p in decoded], np.uint8),
            "height": np.array([len(pixels) for pixels in decoded]),
            "key": np.array([xxhash.xxh3_64_intdigest(p.data) for p in decoded], np.uint64),
            "look": np.array([images.perceptual_hash(p) for p in decoded], np.uint64),
            "reason": reasons,
        }

    def collate(self, rows: Rows) -> dict[str, Any]:
        """`image` is uint8 [rows, size, size, 3]."""
        cv2.setNumThreads(0)
        size, crop = self.input["size"], self.input["crop"]
        batch = torch.empty((len(rows), size, size, 3), dtype=torch.uint8)
        heights, draws = rows.array("height").tolist(), rows.random(5).tolist()
        for slot, stored, height, draw in zip(
            batch.numpy(), rows.lists("pixels"), heights, draws, strict=True
        ):
            pixels = images.restore(stored, height, self.stats["jpeg"])
            width = pixels.shape[1]
            if rows.training and (self.crop_area < 1 or self.stretch > 1):
                pixels = pixels[
                    images.random_box(height, width, self.crop_area, self.stretch, draw)
                ]
            elif crop:
                pixels = pixels[images.centre_box(height, width, crop)]
            cv2.resize(pixels, (size, size), dst=slot)
            if rows.training and draw[4] < self.flip:
                cv2.flip(slot, 1, dst=slot)
        if rows.training and self.transforms:
            for image, seed in zip(batch.permute(0, 3, 1, 2), rows.seeds, strict=True):
                seed_globals(seed)
                for transform in self.transforms:
                    changed = transform(image)
                    if changed.shape != image.shape or changed.dtype != image.dtype:
                        raise UserError(
                            f"preprocessor.transforms: {transform} must keep size and type."
                        )
                    image.copy_(changed)
        return {"image": batch}

    def describe(self, train: Rows) -> tuple[dict[str, Any], list[str]]:
        return {"input": self.input, "cached_as": "JPEG" if self.stats["jpeg"] else "pixels"}, []


class ImageClassification(Supervised):
    scale: Tensor
    shift: Tensor

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        mean, std = (torch.tensor(self.stats["input"][name]) for name in ("mean", "std"))
        self.register_buffer("scale", 1 / (255 * std[:, None, None]), persistent=False)
        self.register_buffer("shift", -(mean / std)[:, None, None], persistent=False)
        return model(outputs=self.target.width)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        # The permuted view is channels-last, which is what fast convolutions want.
        pixels = batch["image"].permute(0, 3, 1, 2).to(self.scale.dtype)
        return self.model(pixels.mul_(self.scale).add_(self.shift))
