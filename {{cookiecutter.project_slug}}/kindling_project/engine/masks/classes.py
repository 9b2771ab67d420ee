"""Finds out what the pixels of a set's masks mean, and turns a mask into class indices."""

import io
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ..errors import UserError, listing
from ..preprocessing.rows import Stats
from ..vision.pixels import DECODE_ERRORS, MAX_PIXELS, File

#: The class index of a pixel that counts in no loss and no score.
IGNORED = 255
#: A mask that was drawn from polygons lists its classes' names under this key of its PNG file.
NAMES_KEY = "class names"
#: A colour, as 0xRRGGBB, is grey if it is a multiple of this.
GREY = 0x010101


class Mask(NamedTuple):
    #: Each pixel's grey level, palette index or colour.
    values: np.ndarray
    #: The colour of each value, or None if the values are colours.
    palette: np.ndarray | None
    names: list[str] | None
    is_lossy: bool

    @property
    def colours(self) -> np.ndarray:
        return self.values if self.palette is None else self.palette[self.values]


def read_mask(file: File) -> Mask:
    with Image.open(io.BytesIO(file["bytes"]) if file["bytes"] else file["path"] or "") as opened:
        if opened.width * opened.height > MAX_PIXELS:
            raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
        names = json.loads(opened.info.get(NAMES_KEY, "null"))
        is_lossy = opened.format == "JPEG"
        image = ImageOps.exif_transpose(opened)
    greys = GREY * np.arange(1 << 16)
    if image.mode == "P":
        palette = np.zeros((256, 3), int)
        given = np.reshape(image.getpalette() or [], (-1, 3))
        palette[: len(given)] = given
        return Mask(np.asarray(image), palette @ [1 << 16, 1 << 8, 1], names, is_lossy)
    if image.mode.startswith(("I", "F")):
        numbers = np.asarray(image)
        if (numbers != numbers.round()).any() or numbers.min() < 0 or numbers.max() >= 1 << 16:
            raise ValueError("its values are not whole numbers from 0 to 65,535")
        return Mask(numbers.astype(np.uint16), greys, names, is_lossy)
    if image.mode in ("1", "L") or (is_lossy and _is_nearly_grey(image)):
        return Mask(np.asarray(image.convert("L")), greys, names, is_lossy)
    pixels = np.asarray(image.convert("RGBA")).astype(np.int32)
    if not pixels[..., :3].any() and pixels[..., 3].min() < 255:  # Only its opacity was painted.
        return Mask(pixels[..., 3].astype(np.uint8), greys, names, is_lossy)
    colours = (pixels[..., 0] << 16 | pixels[..., 1] << 8 | pixels[..., 2]) * (pixels[..., 3] > 0)
    if (colours % GREY).any():
        return Mask(colours, None, names, is_lossy)
    return Mask((colours // GREY).astype(np.uint8), greys, names, is_lossy)


def _is_nearly_grey(image: Image.Image) -> bool:
    return bool(np.ptp(np.asarray(image.convert("RGB")), axis=2).max() < 16)


class _Contents(NamedTuple):
    #: The number of pixels of each pair of a value and its colour.
    counts: dict[tuple[int, int], int]
    has_values: bool
    names: list[str] | None
    is_lossy: bool


def _contents(file: File | None) -> _Contents | None:
    with suppress(*DECODE_ERRORS):  # Encoding reports a file that cannot be read.
        mask = read_mask(file or {"bytes": None, "path": None})
        values, counts = np.unique(mask.values, return_counts=True)
        if len(values) > 1000:
            raise UserError(
                f"The mask {(file and file['path']) or ''} has {len(values):,} colours, like a "
                "photograph. Check data.columns.image and .mask, and save masks as PNG files."
            )
        colours = values if mask.palette is None else mask.palette[values]
        pairs = zip(values.tolist(), colours.tolist(), strict=True)
        found = dict(zip(pairs, counts.tolist(), strict=True))
        return _Contents(found, mask.palette is not None, mask.names, mask.is_lossy)
    return None


def survey_masks(files: list[File], ignore: int | str | None, names: list[str] | None) -> Stats:
    """Returns the `labels`, the value or colour of each in the masks, and the one to ignore."""
    with ThreadPoolExecutor(4) as pool:
        masks = list(filter(None, pool.map(_contents, files)))
    if not masks:
        raise UserError("None of the masks can be read as an image.")
    pairs = {pair for mask in masks for pair in mask.counts}
    # Tools that choose a palette for each file give one index several colours.
    are_colours = not all(mask.has_values for mask in masks) or len(dict(pairs)) < len(pairs)
    counts: Counter[int] = Counter()
    for mask in masks:
        for pair, count in mask.counts.items():
            counts[pair[are_colours]] += count
    values = sorted(counts)

    if any(mask.names for mask in masks):
        if names or ignore != "auto":
            raise UserError("COCO files name their own classes. Leave out data.label_names.")
        own = {name for mask in masks for name in mask.names or ()}
        names = ["background", *sorted(own - {"background"})]
        return _classes(names, list(range(len(names))), IGNORED, False, False)
    if not are_colours and ignore in ("auto", None) and _are_two_tone(masks, counts):
        return _classes(names or ["background", "foreground"], [0, 255], None, False, True)
    if any(mask.is_lossy for mask in masks):
        raise UserError("JPEG blurs a mask's classes into each other. Save the masks as PNG files.")
    if ignore == "auto":
        others = [value for value in values if value != 255]
        are_indices = len(others) > 1 and max(others) < 2 * len(others) + 32
        ignore = 255 if are_indices and not are_colours else None
    if isinstance(ignore, str):
        try:
            ignore = int(ignore.removeprefix("#"), 16)
        except ValueError:
            raise UserError("preprocessor.ignore is auto, null, a number or '#rrggbb'.") from None
    values = [value for value in values if value != ignore]
    if names and not are_colours and max(values, default=0) < len(names):
        names = [name for value, name in enumerate(names) if value != ignore]
        values = [value for value in range(len(names) + 1) if value != ignore][: len(names)]
    spelt = [f"#{value:06x}" if are_colours else str(value) for value in values]
    return _classes(names or spelt, values, ignore, are_colours, False)


def _are_two_tone(masks: list[_Contents], counts: Counter[int]) -> bool:
    """Recognises masks of 0 and 255, also if their edges are blurred or some use 1 for 255."""
    if set(counts) == {0, 1, 255}:
        return not any({1, 255} <= {value for value, _ in mask.counts} for mask in masks)
    bright = sum(count for value, count in counts.items() if value > 223)
    between = [count for value, count in counts.items() if 32 <= value <= 223]
    is_blurred = len(counts) > 32 or any(mask.is_lossy for mask in masks)
    is_plain = set(counts) == {0, 255}
    return max(counts) <= 255 and (
        is_plain
        or (is_blurred and max(between, default=0) < bright / 20 and not _are_dense(counts))
    )


def _are_dense(counts: Counter[int]) -> bool:
    """Says whether the values are many class indices, with 255 as the ignored one."""
    return not any(192 < value < 255 for value in counts)


def _classes(
    names: list[str], values: list[int], ignored: int | None, are_colours: bool, two_tone: bool
) -> Stats:
    if len(names) != len(values):
        raise UserError(
            f"data.label_names has {len(names)} names, and the masks have {listing(values, 20)}."
        )
    if not 2 <= len(values) < 200:
        raise UserError(
            f"The masks have {len(values):,} values or colours, and need 2 to 199. Masks that were "
            "resized with smoothing have too many: resize them by the nearest neighbour."
        )
    flags = {"are_colours": are_colours, "two_tone": two_tone}
    return {"labels": names, "mask_values": values, "ignored": ignored} | flags


def class_indices(mask: Mask, stats: Stats) -> np.ndarray:
    """Raises ValueError if the mask has a value that is no class."""
    values = mask.colours if stats["are_colours"] else mask.values
    if stats["two_tone"] and mask.palette is not None:
        return (values > (0 if values.max() == 1 else 127)).astype(np.uint8)
    indices = {value: index for index, value in enumerate(stats["mask_values"])}
    if mask.names:
        known = {name: index for index, name in enumerate(stats["labels"])}
        indices = {0: 0} | {n: known[name] for n, name in enumerate(mask.names, 1) if name in known}
    indices[stats["ignored"]] = IGNORED
    found, places = np.unique(values, return_inverse=True)
    if unknown := [value for value in found.tolist() if value not in indices]:
        raise ValueError(f"it has values that are no class: {listing(unknown)}")
    return np.array([indices[value] for value in found.tolist()], np.uint8)[places]
