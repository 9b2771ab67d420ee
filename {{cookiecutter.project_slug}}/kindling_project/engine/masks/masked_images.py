"""The base of the segmentation preprocessor. It caches each image with its class indices."""

import colorsys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa

from ..errors import UserError
from ..preprocessing.hooks import Description, Picture
from ..preprocessing.rows import Columns, Rows, Stats, list_column
from ..sources.base import Request
from ..sources.decoding import given_names
from ..vision import pixels
from ..vision.cached_images import SUFFIXES, CachedImages, picture
from ..vision.image_input import input_settings
from .classes import IGNORED, class_indices, read_mask, survey_masks
from .pairs import find_masks


class MaskedImages(CachedImages):
    """configs/experiment/segmentation.yaml explains the arguments.

    A subclass's batches have the lists `images` and `masks`, or tensors of those names.
    """

    roles = ("image", "mask")
    answer_roles = ("mask",)
    file_roles = {"image": SUFFIXES, "mask": SUFFIXES}  # noqa: RUF012
    layouts = (find_masks,)
    encode_batch_size = 32

    def __init__(
        self,
        name: Path,
        short_side: int,
        tile: int,
        ignore: int | str | None,
        label_names: list[str] | str | None,
        decoded_cache_gb: float,
    ) -> None:
        super().__init__(name, decoded_cache_gb)
        if tile % 32 or min(tile, short_side) < 32:
            raise UserError(
                "preprocessor.tile must be a multiple of 32, and .short_side 32 or more."
            )
        self.short_side, self.tile, self.ignore = short_side, tile, ignore
        self.label_names = list(given_names(label_names)) if label_names else None

    def adjust_request(self, request: Request) -> Request:
        request.file_roles = {k: v for k, v in self.file_roles.items() if k in request.columns}
        return request

    def survey(self, rows: pa.Table) -> Stats:
        """A tile is no larger than the usual image needs."""
        sizes = []
        for row in range(0, len(rows), 1 + len(rows) // 100):
            with suppress(*pixels.DECODE_ERRORS):
                size = np.array(pixels.geometry(rows["image"][row].as_py())[:2])
                sizes.append(size * min(1, self.short_side / size.min()))
        usual = np.median(sizes or [[1, 1]], axis=0)
        normalisation = {key: input_settings(self.folder)[key] for key in ("mean", "std")}
        return (
            self.survey_images(rows["image"], float(usual.prod()))
            | survey_masks(rows["mask"].to_pylist(), self.ignore, self.label_names)
            | {"input": normalisation, "tile": min(self.tile, 32 * int(np.ceil(usual.max() / 32)))}
        )

    def encode_for_prediction(self, rows: pa.Table) -> Columns:
        files = rows["image"].to_pylist()
        columns = self.encode_images(files, lambda _: self.short_side)
        pairs = zip(files, columns["reason"], strict=True)
        sizes = [(1, 1) if reason else pixels.geometry(file)[:2] for file, reason in pairs]
        return columns | {"size": np.array(sizes)}

    def encode(self, rows: pa.Table) -> Columns:
        """`mask` is a PNG file at the cached image's size, and `full_mask` at the original's."""
        columns = self.encode_for_prediction(rows)
        masks, full_masks = [], []
        for row, file in enumerate(rows["mask"].to_pylist()):
            width, height = columns["size"][row].tolist()
            try:
                classes = _scaled(class_indices(read_mask(file), self.stats), width, height)
            except pixels.DECODE_ERRORS as error:
                columns["reason"][row] = columns["reason"][row] or f"unusable mask: {error}"
                classes = np.zeros((1, 1), np.uint8)
            scale = min(1, self.short_side / min(classes.shape))
            size = [round(side * scale) for side in classes.shape[::-1]]
            small = cv2.resize(classes, size, interpolation=cv2.INTER_NEAREST_EXACT)
            masks.append(cv2.imencode(".png", small)[1])
            full_masks.append(cv2.imencode(".png", classes)[1] if scale < 1 else [])
        return columns | {
            "mask": list_column(masks, np.uint8),
            "full_mask": list_column(full_masks, np.uint8),
        }

    def masks(self, rows: Rows, full_size: bool = False) -> Iterator[np.ndarray]:
        """Yields each row's class indices, as uint8 [height, width]."""
        for small, full in zip(rows.lists("mask"), rows.lists("full_mask"), strict=True):
            yield cv2.imdecode(full if full_size and len(full) else small, cv2.IMREAD_GRAYSCALE)

    def images_with_masks(self, rows: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for image, mask in zip(self.images(rows), self.masks(rows), strict=True):
            if mask.shape != image.shape[:2]:  # A JPEG that is decoded smaller may round otherwise.
                mask = cv2.resize(mask, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            yield image, mask

    def shares(self, rows: Rows) -> np.ndarray:
        """Returns the fraction of each row's pixels that each class has, as [rows, classes]."""
        counts = [np.bincount(mask.ravel(), minlength=256) / mask.size for mask in self.masks(rows)]
        return np.array(counts)[:, : len(self.stats["labels"])]

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        return [
            {
                "label": [
                    name for name, share in zip(self.stats["labels"], own, strict=True) if share
                ]
            }
            for own in self.shares(rows)
        ]

    def describe(self, train: Rows) -> Description:
        sample = Rows(train.examples, train.index[:: 1 + len(train) // 1000])
        shares = zip(self.stats["labels"], self.shares(sample).mean(0), strict=True)
        facts: dict[str, object] = {"pixels": {name: f"{share:.2%}" for name, share in shares}}
        if self.stats["ignored"] is not None:
            facts["ignored_value"] = self.stats["ignored"]
        return facts | {"tile": self.stats["tile"]}, []

    def pictures(self, batch: Columns) -> Iterator[Picture]:
        for image, mask in zip(batch["images"], batch["masks"], strict=True):
            yield overlay_picture(np.asarray(image), [np.asarray(mask)])


def _scaled(classes: np.ndarray, width: int, height: int) -> np.ndarray:
    """Scales a mask to its image's size, if their shapes agree up to the rounding of a side."""
    own_height, own_width = classes.shape
    if abs(own_width * height - own_height * width) > max(width, height, own_width, own_height):
        raise ValueError(f"it is {own_width} by {own_height}, and its image {width} by {height}")
    return cv2.resize(classes, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)


def overlay_picture(image: np.ndarray, masks: list[np.ndarray]) -> Picture:
    """Shows the image once for each mask, side by side. The first class has no tint."""
    hues = [colorsys.hsv_to_rgb(index * 0.382 % 1, 0.9, 255) for index in range(IGNORED)]
    tints = np.array([*hues, (128, 128, 128)])
    scale = 200 / max(image.shape[:2])
    size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    small, panels = cv2.resize(image, size, interpolation=cv2.INTER_AREA), []
    for mask in masks:
        classes = cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
        panels.append(np.where(classes[..., None] > 0, (small + tints[classes]) / 2, small))
    return picture(np.hstack(panels).astype(np.uint8), 400)
