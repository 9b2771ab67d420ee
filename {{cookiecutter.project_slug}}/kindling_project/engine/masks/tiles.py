"""Predicts an image of any size in tiles, and writes the result as a mask.

export.py copies this file beside a model, so it imports nothing from the project.
"""

import io
import itertools
from collections.abc import Callable

import cv2
import numpy as np
from PIL import Image

#: The model gets this many tiles at once.
TILES_AT_ONCE = 8


def tiled_logits(
    image: np.ndarray, tile: int, logits_of: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Returns logits [classes, height, width]. `logits_of` gets uint8 [tiles, tile, tile, 3].

    Tiles overlap by a quarter or more, and each counts most at its centre.
    """
    height, width = image.shape[:2]
    padding = max(0, tile - height), max(0, tile - width)
    image = cv2.copyMakeBorder(image, 0, padding[0], 0, padding[1], cv2.BORDER_REFLECT_101)
    starts = [
        np.linspace(0, side - tile, 1 + -(-(side - tile) // (tile * 3 // 4))).astype(int)
        for side in image.shape[:2]
    ]
    places = [np.s_[y : y + tile, x : x + tile] for y, x in itertools.product(*starts)]
    ramp = np.minimum(np.arange(tile), np.arange(tile)[::-1]).astype(np.float32) + 1
    weight, weights = np.outer(ramp, ramp), np.zeros(image.shape[:2], np.float32)
    total = None
    for chosen in itertools.batched(places, TILES_AT_ONCE):
        logits = logits_of(np.stack([image[place] for place in chosen]))
        if total is None:
            total = np.zeros((logits.shape[1], *weights.shape), np.float32)
        for place, own in zip(chosen, logits, strict=True):
            total[:, *place] += own * weight
            weights[place] += weight
    assert total is not None
    return total[:, :height, :width] / weights[:height, :width]


def largest_logits(logits: np.ndarray, width: int, height: int) -> np.ndarray:
    """Returns each pixel's class at this size. Only one class's logits are enlarged at a time."""
    classes = np.zeros((height, width), np.uint8)
    highest = cv2.resize(logits[0], (width, height))
    for index in range(1, len(logits)):
        own = cv2.resize(logits[index], (width, height))
        classes[own > highest] = index
        np.maximum(highest, own, out=highest)
    return classes


def mask_file(classes: np.ndarray, values: list[int], are_colours: bool) -> bytes:
    """Returns a PNG file in which each class has its value or colour from training."""
    if are_colours:
        image = Image.fromarray(classes)
        image.putpalette(b"".join(value.to_bytes(3) for value in values))
    else:
        image = Image.fromarray(
            np.array(values, np.uint16 if max(values) > 255 else np.uint8)[classes]
        )
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
