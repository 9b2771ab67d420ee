"""Decoding images once into the cache, and cropping them from it straight into a batch.

Images are uint8, [height, width, 3], RGB.
"""

import io
import math
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
    ".heif",
)
MAX_PIXELS = 170_000_000
#: What a damaged or oversized file raises. Pillow's decoders use all of these.
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


def decode(
    file: dict[str, Any], short_side: int, levels: Sequence[float] = (0, 65535)
) -> np.ndarray:
    """Upright and RGB, and shrunk to `short_side`. `levels` are black and white beyond 8 bits."""
    pixels = _read(file, short_side)
    if pixels.dtype != np.uint8:
        scaled = (pixels.astype(np.float32) - levels[0]) * (255 / (levels[1] - levels[0]))
        pixels = np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)
    pixels = _to_rgb(pixels)
    scale = short_side / min(pixels.shape[:2])
    if scale >= 1:
        return pixels
    size = [round(side * scale) for side in pixels.shape[1::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def find_levels(files: Iterable[dict[str, Any]]) -> list[float]:
    """The range that deep images use: a 16-bit file often holds 12 bits, and a float 0 to 1."""
    low, high = 0.0, 0.0
    for file in files:
        with suppress(*DECODE_ERRORS):
            if (pixels := _read(file, 1, only_deep=True)).dtype != np.uint8:
                low, high = min(low, float(np.nanmin(pixels))), max(high, float(np.nanmax(pixels)))
    usual = [top for top in (1, 255, 1023, 4095, 16383, 65535) if top / 4 < high <= top * 1.05]
    return [low, min(usual, default=high or 65535)]


def _read(file: dict[str, Any], short_side: int, only_deep: bool = False) -> np.ndarray:
    content = file["bytes"]
    if content and content.startswith(b"\x93NUMPY"):
        return np.load(io.BytesIO(content), allow_pickle=False)
    source = io.BytesIO(content) if content else Path(file["path"] or "")
    with warnings.catch_warnings(action="ignore"), Image.open(source) as image:
        deep = image.mode.startswith(("I", "F"))
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
        if only_deep and not deep:
            return np.zeros(0, np.uint8)
        image.draft("RGB", (short_side, short_side))  # JPEG can decode at a fraction of its size
        ImageOps.exif_transpose(image, in_place=True)
        mode = "RGBA" if image.has_transparency_data else "RGB"
        return np.asarray(image if deep or image.mode == mode else image.convert(mode))


def _to_rgb(pixels: np.ndarray) -> np.ndarray:
    """From any order of channels. What is transparent becomes white, as viewers show it."""
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise ValueError(f"an array of shape {pixels.shape} is no image")
    if pixels.shape[2] == 4:
        opacity = pixels[..., 3:] / np.float32(255)
        return (pixels[..., :3] * opacity + 255 * (1 - opacity)).round().astype(np.uint8)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else np.ascontiguousarray(pixels)


def perceptual_hash(pixels: np.ndarray) -> int:
    """64 bits that survive resizing and compression: the signs of the lowest frequencies."""
    small = cv2.resize(
        cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (32, 32), interpolation=cv2.INTER_AREA
    )
    frequencies = cv2.dct(small.astype(np.float32))[:8, :8]
    return int.from_bytes(np.packbits(frequencies > np.median(frequencies)).tobytes())


def store(pixels: np.ndarray, as_jpeg: bool) -> np.ndarray:
    """The bytes to cache. A JPEG takes a tenth of the room, and must be decoded each time."""
    if not as_jpeg:
        return pixels.reshape(-1)
    return cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 90])[1].reshape(-1)


def restore(stored: np.ndarray, height: int, as_jpeg: bool) -> np.ndarray:
    return cv2.imdecode(stored, cv2.IMREAD_COLOR_RGB) if as_jpeg else stored.reshape(height, -1, 3)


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
