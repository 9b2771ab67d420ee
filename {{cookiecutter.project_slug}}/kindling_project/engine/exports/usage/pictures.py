"""8-bit images, read and resized as in training."""

from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps


def read(path: Any, short_side: int) -> np.ndarray:
    with Image.open(path) as image:
        image.draft("RGB", (short_side, short_side))
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    white = Image.new("RGBA", upright.size, "white")
    pixels = np.asarray(Image.alpha_composite(white, upright).convert("RGB"))
    scale = short_side / min(upright.size)
    size = [round(side * min(1, scale)) for side in upright.size]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def square(path: Any, seen: dict[str, Any]) -> np.ndarray:
    """`seen` is the settings' `input`."""
    pixels = read(path, round(seen["size"] / min(seen["crop"] or 1, 0.875)))
    if seen["crop"]:
        side = max(1, round(min(pixels.shape[:2]) * seen["crop"]))
        top, left = ((length - side) // 2 for length in pixels.shape[:2])
        pixels = pixels[top : top + side, left : left + side]
    return cv2.resize(pixels, (seen["size"],) * 2)


def normalised(images: list[np.ndarray], seen: dict[str, Any]) -> np.ndarray:
    values = (np.stack(images) / 255 - seen["mean"]) / seen["std"]
    return values.transpose(0, 3, 1, 2).astype(np.float32)
