"""Square crops of images, for classifiers.

Each image is decoded once, at a little over the model's size. A batch is cropped from that cache,
and stays uint8 until it is on the device.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import pyarrow as pa
import torch
from torch import Tensor

from ..errors import UserError
from ..preprocessing.preprocessor import Stats
from ..preprocessing.rows import Rows
from ..seeding import seed_globals
from ..sources.arrays import find_arrays
from ..sources.folders import find_class_folders
from . import images
from .image_input import has_processor, input_settings, load_processor
from .pictured import Pictured


class Cropping(Pictured):
    """The arguments are explained in configs/experiment/image_classification.yaml."""

    layouts = (find_class_folders, find_arrays)
    encode_batch_size = 64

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
        self.crop_area, self.stretch, self.flip = crop_area, stretch, flip
        self.transforms = transforms

    def cache_key(self) -> object:
        return self.input, self.decoded_cache_gb

    def survey(self, rows: pa.Table) -> Stats:
        area = self.short_side**2 * 4 / 3
        return {"input": self.input} | images.survey(rows["image"], area, self.decoded_cache_gb)

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        return images.encode(rows["image"].to_pylist(), self.stats, lambda _: self.short_side)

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
                pixels = pixels[random_box(height, width, self.crop_area, self.stretch, draw)]
            elif crop:
                pixels = pixels[centre_box(height, width, crop)]
            cv2.resize(pixels, (size, size), dst=slot)
            if rows.training and draw[4] < self.flip:
                cv2.flip(slot, 1, dst=slot)
        if rows.training and self.transforms:
            for image, seed in zip(batch.permute(0, 3, 1, 2), rows.seeds, strict=True):
                self._transform(image, seed)
        return {"image": batch}

    def _transform(self, image: Tensor, seed: int) -> None:
        seed_globals(seed)
        for transform in self.transforms:
            changed = transform(image)
            if changed.shape != image.shape or changed.dtype != image.dtype:
                raise UserError(f"preprocessor.transforms: {transform} must keep size and type.")
            image.copy_(changed)

    def save(self, folder: Path) -> None:
        if has_processor(self.folder):
            own = load_processor(self.folder).to_dict()
            given = {key: own[key] for key in ("size", "crop_size") if own.get(key)}
            scale = self.input["size"] / min(min(sides.values()) for sides in given.values())
            sizes = {key: {k: round(v * scale) for k, v in given[key].items()} for key in given}
            load_processor(self.folder, **sizes).save_pretrained(folder)

    def describe(self, train: Rows) -> tuple[dict[str, Any], list[str]]:
        return {"input": self.input, "cached_as": "JPEG" if self.stats["jpeg"] else "pixels"}, []


def centre_box(height: int, width: int, share: float) -> tuple[slice, slice]:
    side = max(1, round(min(height, width) * share))
    return _box((height - side) // 2, (width - side) // 2, side, side)


def random_box(
    height: int, width: int, least_area: float, stretch: float, draws: list[float]
) -> tuple[slice, slice]:
    """A box with `least_area` to all of the image's area, from four numbers in [0, 1)."""
    area = height * width * (least_area + (1 - least_area) * draws[0])
    ratio = stretch ** (2 * draws[1] - 1)
    tall = max(1, min(height, round(math.sqrt(area / ratio))))
    wide = max(1, min(width, round(math.sqrt(area * ratio))))
    return _box(int((height - tall + 1) * draws[2]), int((width - wide + 1) * draws[3]), tall, wide)


def _box(top: int, left: int, height: int, width: int) -> tuple[slice, slice]:
    return slice(top, top + height), slice(left, left + width)
