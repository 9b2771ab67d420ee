"""Places an image on a canvas. Sizes are given as width and height.

export.py copies this file beside a model, so it imports nothing from the project.
"""

import cv2
import numpy as np

GREY = (114, 114, 114)


def short_side(size: tuple[int, int], long_side: int) -> int:
    """Returns the short side of an image once it is scaled to `long_side`."""
    return max(1, round(long_side * min(size) / max(size)))


def fitting_scales(sizes: np.ndarray, canvas: np.ndarray, long_side: int) -> np.ndarray:
    """Returns the factor that gives each image `long_side`, or less if it would not fit."""
    return np.minimum(long_side / sizes.max(1), (canvas / sizes).min(1))


def paint(canvas: np.ndarray, image: np.ndarray, size: np.ndarray, shift: np.ndarray) -> None:
    """Fills the canvas with the image at this size and place. A negative width mirrors it."""
    scale = size / image.shape[1::-1]
    # Boxes count from a pixel's edge, and OpenCV counts from its centre.
    matrix = np.column_stack([np.diag(scale), shift + (scale - 1) / 2])
    cv2.warpAffine(image, matrix, canvas.shape[1::-1], canvas, borderValue=GREY)
