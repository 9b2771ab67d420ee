"""What all tasks on images share: finding near-duplicates, and pictures for the reports."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from ..preparation.duplicates import number
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Rows
from . import images
from .similar import near_clusters


class Pictured(Preprocessor):
    """Its `encode` must give the columns of `images.encode`, and its batches a uint8 `image`."""

    file_roles = {"image": images.SUFFIXES}  # noqa: RUF012

    def ties(self, rows: Rows) -> tuple[dict[str, np.ndarray], list[str]]:
        near, alike, complete = near_duplicates(rows.array("perceptual_hash"))
        remedy = "If some show the same object, name it in data.columns.group."
        warnings = []
        if alike:
            warnings.append(
                f"{alike:,} images look too much alike to tell near-duplicates among them. {remedy}"
            )
        if not complete:
            warnings.append(
                "So many images are similar that the search for near-duplicates could not compare "
                f"them all, and some may lie in different splits. {remedy}"
            )
        return {"copies": near}, warnings

    def pictures(self, batch: Any) -> Iterator[dict[str, Any]]:
        return (picture(pixels, 160) for pixels in batch["image"].numpy())


def picture(pixels: np.ndarray, side: int) -> dict[str, Any]:
    """What the templates' `image` takes, at most `side` pixels wide and high."""
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    image.save(buffer, "JPEG", quality=90)
    address = "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
    return {"address": address, "width": pixels.shape[1], "height": pixels.shape[0], "boxes": []}


def near_duplicates(hashes: np.ndarray) -> tuple[np.ndarray, int, bool]:
    """A number for each row, shared by near-duplicates; how many rows merely look alike; and
    whether the search was complete.

    A cluster that holds over 5% of the data is no set of copies: it is what a fixed camera gives.
    Kept together it would decide the split, so its rows count as different.
    """
    distinct, which = np.unique(hashes, return_inverse=True)
    clusters, complete = near_clusters(distinct)
    clusters = clusters[which]
    alike = np.bincount(clusters)[clusters] > max(10, 0.05 * len(hashes))
    clusters[alike] = len(hashes) + np.flatnonzero(alike)
    return number(clusters), int(alike.sum()), complete
