"""The base of the image preprocessors. It decodes each image once, into the cache."""

import base64
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset
from PIL import Image

from ..preprocessing.hooks import Picture
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Columns, Rows, Stats, list_column
from ..sources.records import from_records
from . import pixels
from .pixels import File
from .similar import near_duplicates, perceptual_hash

SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif")
SUFFIXES += (".tiff", ".webp", ".ppm", ".pgm", ".avif", ".heic", ".heif")


class CachedImages(Preprocessor):
    """Reads the role `image`. A subclass's batches have `image`, as uint8 [rows, height, width, 3].

    A set whose pixels would take more than `decoded_cache_gb` is cached as JPEG. That takes a tenth
    of the room, and must be decoded for each batch.
    """

    file_roles = {"image": SUFFIXES}  # noqa: RUF012

    def __init__(self, folder: Path | None, decoded_cache_gb: float) -> None:
        self.folder = folder
        self.decoded_cache_gb = decoded_cache_gb

    def survey_images(self, files: pa.ChunkedArray, area: float) -> Stats:
        """Decides how to cache images of about `area` pixels, the same way on every machine."""
        sample = (files[row].as_py() for row in range(0, len(files), 1 + len(files) // 100))
        gigabytes = 3 * area * len(files) / 1e9
        return {"jpeg": gigabytes > self.decoded_cache_gb, "levels": pixels.find_levels(sample)}

    def encode_images(self, files: list[File], short_side: Callable[[File], int]) -> Columns:
        """Returns the columns that `images` reads, and those that find duplicates."""
        cv2.setNumThreads(0)  # The images are small, and its thread pool does not survive a fork.
        images, reasons = [], []
        for file in files:
            try:
                image, reason = pixels.decode(file, short_side(file), self.stats["levels"]), None
            except pixels.DECODE_ERRORS as error:
                cause = re.sub(r" <_io.BytesIO.*", "", str(error))
                image, reason = np.zeros((1, 1, 3), np.uint8), f"unreadable image: {cause}"
            images.append(image)
            reasons.append(reason)
        return {
            "pixels": list_column(list(map(self._to_bytes, images)), np.uint8),
            "height": np.array([len(image) for image in images]),
            "key": np.array([xxhash.xxh3_64_intdigest(image.data) for image in images], np.uint64),
            "perceptual_hash": np.array(list(map(perceptual_hash, images)), np.uint64),
            "reason": reasons,
        }

    def images(self, rows: Rows) -> Iterator[np.ndarray]:
        """Yields each row's cached image, as a read-only uint8 array [height, width, 3]."""
        cv2.setNumThreads(0)
        return map(self._from_bytes, rows.lists("pixels"), rows.array("height").tolist())

    def _to_bytes(self, image: np.ndarray) -> np.ndarray:
        if self.stats["jpeg"]:
            image = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 90])[1]
        return image.reshape(-1)

    def _from_bytes(self, stored: np.ndarray, height: int) -> np.ndarray:
        if self.stats["jpeg"]:
            return cv2.imdecode(stored, cv2.IMREAD_COLOR_RGB)
        return stored.reshape(height, -1, 3)

    def decode(self, rows: Rows, names: list[str]) -> Columns:
        others = [name for name in names if name not in ("pixels", "height", "perceptual_hash")]
        images = list(map(Image.fromarray, self.images(rows)))
        return {"image": images} | super().decode(rows, others)

    def ties(self, rows: Rows) -> tuple[dict[str, np.ndarray], list[str]]:
        clusters, too_alike, complete = near_duplicates(rows.array("perceptual_hash"))
        remedy = "If some show the same object, name it in data.columns.group."
        warnings = []
        if too_alike:
            warnings.append(
                f"{too_alike:,} images look too much alike to tell near-duplicates among them. "
                + remedy
            )
        if not complete:
            warnings.append(
                "So many images are similar that the search for near-duplicates could not compare "
                f"them all, and some may lie in different splits. {remedy}"
            )
        return {"copies": clusters}, warnings

    def pictures(self, batch: Columns) -> Iterator[Picture]:
        return (picture(image, 160) for image in batch["image"].numpy())


def picture(image: np.ndarray, side: int) -> Picture:
    """Shrinks an image to at most `side` pixels, for a report."""
    small, buffer = Image.fromarray(image), io.BytesIO()
    small.thumbnail((side, side))
    small.save(buffer, "JPEG", quality=90)
    address = "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
    return {"address": address, "width": image.shape[1], "height": image.shape[0], "boxes": []}


def dataset_of_arrays(images: np.ndarray, labels: np.ndarray) -> Dataset:
    """Makes a Hugging Face dataset with the columns `image` and `label`."""
    rows = ({"image": image, "label": label} for image, label in zip(images, labels, strict=True))
    return Dataset(pa.concat_tables(from_records(rows, len(images))))
