"""Images for classifiers, which take a square of a fixed size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch import Tensor

from ..errors import UserError
from ..preparation.duplicates import join
from ..preprocessing.encoding import file_identity, hash_cells
from ..preprocessing.hooks import Description
from ..preprocessing.rows import Columns, Rows, Stats
from ..seeding import seed_globals
from ..sources.arrays import find_arrays
from ..sources.base import Request
from ..sources.folders import find_class_folders
from .cached_images import CachedImages
from .image_input import has_processor, input_settings, load_processor
from .pixels import cached_short_side


class SquareImages(CachedImages):
    """Caches each image at a little over the model's size. A subclass crops it in `collate`.

    `self.input` has the `size`, centre `crop`, `mean` and `std` that the model was trained with.
    """

    layouts = (find_class_folders, find_arrays)
    encode_batch_size = 64

    def __init__(self, name: Path | None, size: int | None, decoded_cache_gb: float) -> None:
        super().__init__(name, decoded_cache_gb)
        self.input = input_settings(name)
        if size:
            self.input["size"] = size

    def survey(self, rows: pa.Table) -> Stats:
        area = cached_short_side(self.input) ** 2 * 4 / 3
        return {"input": self.input} | self.survey_images(rows["image"], area)

    def encode(self, rows: pa.Table) -> Columns:
        short_side = cached_short_side(self.input)
        return self.encode_images(rows["image"].to_pylist(), lambda _: short_side)

    def save(self, folder: Path) -> None:
        """Saves the model's image processor, scaled to the size that was trained on."""
        if not has_processor(self.folder):
            return
        stored = load_processor(self.folder).to_dict()
        sizes = {key: stored[key] for key in ("size", "crop_size") if stored.get(key)}
        scale = self.input["size"] / min(min(sides.values()) for sides in sizes.values())
        for key, sides in sizes.items():
            sizes[key] = {side: round(length * scale) for side, length in sides.items()}
        load_processor(self.folder, **sizes).save_pretrained(folder)

    def describe(self, train: Rows) -> Description:
        return {"input": self.input, "cached_as": "JPEG" if self.stats["jpeg"] else "pixels"}, []


class SharedImages(SquareImages):
    """For data in which many rows have the same image, each with its own `text`.

    An image's pixels are cached only with its first row. The column `back` says how many rows back
    that is. The rows of one image stay in one split.
    """

    def adjust_request(self, request: Request) -> Request:
        return replace(request, shared_role="image")

    def survey(self, rows: pa.Table) -> Stats:
        # The number of distinct images decides whether they are cached as JPEG.
        first_rows, _ = _distinct_images(rows)
        return super().survey(rows[: len(first_rows)])

    def encode(self, rows: pa.Table) -> Columns:
        first_rows, which = _distinct_images(rows)
        images = super().encode(rows.take(first_rows))
        back = np.arange(len(rows)) - first_rows[which]
        return {
            "pixels": images["pixels"].take(pa.array(which, mask=back != 0)),
            "back": back,
            "height": images["height"][which],
            "perceptual_hash": images["perceptual_hash"][which],
            "image_key": images["key"][which],
            "key": images["key"][which] ^ hash_cells(rows, ["text"]),
            "reason": [images["reason"][image] for image in which],
        }

    def images(self, rows: Rows) -> Iterator[np.ndarray]:
        return super().images(Rows(rows.examples, rows.index - rows.array("back")))

    def ties(self, rows: Rows) -> tuple[dict[str, np.ndarray], list[str]]:
        near, warnings = super().ties(rows)
        return {"an image": join([rows.array("image_key"), near["copies"]])}, warnings

    def describe(self, train: Rows) -> Description:
        facts, warnings = super().describe(train)
        cached = int((train.examples.column("back").to_numpy() == 0).sum())
        return facts | {"cached_images": cached}, warnings


def _distinct_images(rows: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first row of each distinct image, and which of those images each row has."""
    names = np.array([file_identity(file.as_py()) or "" for file in rows["image"]], object)
    return np.unique(names, return_index=True, return_inverse=True)[1:]


def apply_transforms(
    transforms: Sequence[Callable[[Tensor], Tensor]], batch: Tensor, seeds: list[int]
) -> None:
    """Transforms each image of a batch in place, with the global generators seeded for its row."""
    for image, seed in zip(batch.permute(0, 3, 1, 2), seeds, strict=True):
        seed_globals(seed)
        for transform in transforms:
            changed = transform(image)
            if changed.shape != image.shape or changed.dtype != image.dtype:
                raise UserError(f"preprocessor.transforms: {transform} must keep size and type.")
            image.copy_(changed)
