"""What all tasks on images share: finding near-duplicates, and pictures for the reports."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from . import images
from .preparation.duplicates import connect, number
from .preprocessor import Preprocessor
from .rows import Rows

#: Perceptual hashes that differ in at most this many of their 64 bits are near-duplicates.
NEAR_BITS = 4
NEIGHBOURS = 64


class Pictured(Preprocessor):
    """Its `encode` must give the columns of `images.encode`, and its batches a uint8 `image`."""

    file_roles = {"image": images.SUFFIXES}  # noqa: RUF012

    def ties(self, rows: Rows) -> tuple[dict[str, np.ndarray], list[str]]:
        near, alike = near_duplicates(rows.array("look"))
        warning = (
            f"{alike:,} images look too much alike to tell near-duplicates among them. If some "
            "show the same object, name it in data.columns.group."
        )
        return {"copies": near}, [warning] if alike else []

    def pictures(self, batch: Any) -> Iterator[dict[str, Any]]:
        return (picture(pixels, 160) for pixels in batch["image"].numpy())


def picture(pixels: np.ndarray, side: int) -> dict[str, Any]:
    """What the templates' `image` takes, at most `side` pixels wide and high."""
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    image.save(buffer, "JPEG", quality=90)
    address = "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
    return {"address": address, "width": pixels.shape[1], "height": pixels.shape[0], "boxes": []}


def near_duplicates(looks: np.ndarray) -> tuple[np.ndarray, int]:
    """A number for each row, shared by near-duplicates; and how many rows merely look alike.

    Two hashes within NEAR_BITS agree on one of NEAR_BITS + 1 bands, so sorting by each band in turn
    brings them together. Each is compared with its next NEIGHBOURS, which keeps the time linear and
    misses no pair until about 200,000 images.

    A cluster that holds over 5% of the data is no set of copies: it is what a fixed camera gives.
    Kept together it would decide the split, so its rows count as different.
    """
    distinct, which = np.unique(looks, return_inverse=True)
    pairs = [(np.zeros(0, int), np.zeros(0, int))]
    for shift in map(np.uint64, np.linspace(0, 64, NEAR_BITS + 1, endpoint=False)):
        order = np.argsort((distinct << shift) | (distinct >> (np.uint64(64) - shift)))
        ordered = distinct[order]
        for gap in range(1, min(NEIGHBOURS + 1, len(order))):
            near = np.flatnonzero(np.bitwise_count(ordered[gap:] ^ ordered[:-gap]) <= NEAR_BITS)
            pairs.append((order[near], order[near + gap]))
    clusters = connect(len(distinct), pairs)[which]
    alike = np.bincount(clusters)[clusters] > max(10, 0.05 * len(looks))
    clusters[alike] = len(looks) + np.flatnonzero(alike)
    return number(clusters), int(alike.sum())
