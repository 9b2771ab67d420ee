"""Decodes and resizes images. An image is a uint8 RGB array of shape [height, width, 3].

export.py copies this file beside a model, so it imports nothing from the project.
"""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypedDict

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

MAX_PIXELS = 170_000_000
NUMPY_MAGIC = b"\x93NUMPY"
#: Pillow's decoders raise all of these for a damaged or oversized file.
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


class File(TypedDict):
    """A file by its content or by its name, in the form that Hugging Face datasets use."""

    bytes: bytes | None
    path: str | None


class InputSettings(TypedDict):
    """How a model wants its images. `crop` is None if it wants them squeezed into a square."""

    size: int
    crop: float | None
    mean: list[float]
    std: list[float]


def cached_short_side(settings: InputSettings) -> int:
    """Returns a size a little over the model's input, which leaves room for cropping."""
    return round(settings["size"] / min(settings["crop"] or 1, 0.875))


def centre_crop(image: np.ndarray, fraction: float | None) -> np.ndarray:
    """Returns the central square whose side is this fraction of the short side."""
    if not fraction:
        return image
    height, width = image.shape[:2]
    side = max(1, round(min(height, width) * fraction))
    top, left = (height - side) // 2, (width - side) // 2
    return image[top : top + side, left : left + side]


def geometry(file: File) -> tuple[int, int, int]:
    """Reads the upright width and height, and the EXIF orientation, from the header alone."""
    content = file["bytes"]
    if content and content.startswith(NUMPY_MAGIC):
        height, width = _to_rgb(_read(file, 1)).shape[:2]
        return width, height, 1
    with _opened(file) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        # Pillow reports a TIFF file's size as upright already.
        if orientation not in range(1, 9) or image.format == "TIFF":
            orientation = 1
        if orientation > 4:
            return image.height, image.width, orientation
        return image.width, image.height, orientation


def decode(file: File, short_side: int, levels: Sequence[float] = (0, 65535)) -> np.ndarray:
    """Returns the image upright, and shrunk to `short_side` if it is larger.

    `levels` are the values of black and white in an image that has more than 8 bits.
    """
    # Pillow keeps the high byte of 16-bit colour, which is right only if all 16 bits are in use.
    image = _read(file, short_side, deep_colour=levels[1] != 65535)
    if image.dtype != np.uint8:
        scaled = (image.astype(np.float32) - levels[0]) * (255 / (levels[1] - levels[0]))
        image = np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)
    image = _to_rgb(image)
    scale = short_side / min(image.shape[:2])
    if scale >= 1:
        return image
    size = [round(side * scale) for side in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def find_levels(files: Iterable[File]) -> list[float]:
    """Finds the range of values in images of over 8 bits. A 16-bit file often holds only 12."""
    low, high = 0.0, 0.0
    for file in files:
        with suppress(*DECODE_ERRORS):
            image = _read(file, 1, only_deep=True, deep_colour=True)
            if image.dtype != np.uint8:
                low = min(low, float(np.nanmin(image)))
                high = max(high, float(np.nanmax(image)))
    usual = [top for top in (1, 255, 1023, 4095, 16383, 65535) if top / 4 < high <= top * 1.05]
    return [low, min(usual, default=high or 65535)]


@contextmanager
def _opened(file: File) -> Iterator[ImageFile.ImageFile]:
    source = io.BytesIO(file["bytes"]) if file["bytes"] else Path(file["path"] or "")
    # Pillow warns about images that are below MAX_PIXELS, which is the limit that counts here.
    large = Image.DecompressionBombWarning
    with warnings.catch_warnings(action="ignore", category=large), Image.open(source) as image:
        yield image


def _read(
    file: File, short_side: int, only_deep: bool = False, deep_colour: bool = False
) -> np.ndarray:
    content = file["bytes"]
    if content and content.startswith(NUMPY_MAGIC):
        return np.load(io.BytesIO(content), allow_pickle=False)
    with _opened(file) as image:
        deep = image.mode.startswith(("I", "F"))
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
        if deep_colour and not deep and any(";16" in str(tile.args) for tile in image.tile):
            encoded = np.frombuffer(content or Path(file["path"] or "").read_bytes(), np.uint8)
            decoded = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
            if decoded is not None and decoded.dtype == np.uint16:
                return decoded
        if only_deep and not deep:
            return np.zeros(0, np.uint8)
        image.draft("RGB", (short_side, short_side))  # A JPEG can decode at a smaller size.
        ImageOps.exif_transpose(image, in_place=True)
        mode = "RGBA" if image.has_transparency_data else "RGB"
        return np.asarray(image if deep or image.mode == mode else image.convert(mode))


def _to_rgb(image: np.ndarray) -> np.ndarray:
    """Takes the channels first or last. Transparent pixels become white, as viewers show them."""
    image = np.atleast_3d(image)
    if image.shape[2] not in (1, 3, 4):
        image = np.moveaxis(image, 0, 2)
    if image.ndim != 3 or image.shape[2] not in (1, 3, 4):
        raise ValueError(f"an array of shape {image.shape} is not an image")
    if image.shape[2] == 4:
        opacity = image[..., 3:] / np.float32(255)
        return (image[..., :3] * opacity + 255 * (1 - opacity)).round().astype(np.uint8)
    return image.repeat(3, axis=2) if image.shape[2] == 1 else np.ascontiguousarray(image)


def normalise(images: list[np.ndarray], mean: list[float], std: list[float]) -> np.ndarray:
    """Makes an exported model's input. In training, `Normalise` does this on the device."""
    values = (np.stack(images) / 255 - mean) / std
    return values.transpose(0, 3, 1, 2).astype(np.float32)


def evaluation_input(paths: list[str], settings: InputSettings, levels: list[float]) -> np.ndarray:
    """Prepares files for an exported classifier, by the steps that evaluation takes."""
    images = []
    for path in paths:
        image = decode({"bytes": None, "path": path}, cached_short_side(settings), levels)
        image = centre_crop(image, settings["crop"])
        images.append(cv2.resize(image, (settings["size"], settings["size"])))
    return normalise(images, settings["mean"], settings["std"])
