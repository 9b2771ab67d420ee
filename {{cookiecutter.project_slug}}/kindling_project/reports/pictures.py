"""A batch's images, with their boxes, as the templates' `image` macro takes them."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data.preprocessor import Stats

MARKS = ("boxes", "classes")


def pictures_in(
    batch: Any, stats: Stats, views: Sequence[dict[str, Any]] = (), most: int | None = None
) -> list[dict[str, Any]]:
    """Of a batch whose `image` is uint8 [rows, height, width, 3]. `views` are Task.draw's."""
    images = batch.get("image") if isinstance(batch, dict) else None
    if not (
        isinstance(images, Tensor) and images.dtype == torch.uint8 and images.shape[3:] == (3,)
    ):
        return []
    pictures = []
    for row, pixels in enumerate(images[:most].numpy()):
        boxes = _boxes("truth", {k: batch[k][row] for k in MARKS if k in batch}, stats)
        boxes += _boxes("forecast", views[row] if views else {}, stats)
        address = _address(pixels, 512 if boxes else 160)
        height, width = pixels.shape[:2]
        pictures.append({"address": address, "width": width, "height": height, "boxes": boxes})
    return pictures


def _boxes(kind: str, marks: dict[str, Any], stats: Stats) -> list[dict[str, Any]]:
    if not all(name in marks for name in MARKS):
        return []
    return [
        {"kind": kind, "corners": corners, "label": stats["labels"][label]}
        for corners, label in zip(marks["boxes"].tolist(), marks["classes"].tolist(), strict=True)
        if label >= 0
    ]


def _address(pixels: np.ndarray, side: int) -> str:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    image.save(buffer, "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
