"""from usage import predict

# Each prediction is the content of a PNG file.
predict([{"image": "photo.jpg"}])
"""

import numpy as np

from ...exports.runtime import Row, row_by_row, run, settings
from ...vision.pixels import File, decode, geometry, normalise
from ..tiles import largest_logits, mask_file, tiled_logits


@row_by_row
def predict(rows: list[Row]) -> list[Row]:
    return [{"prediction": _mask({"bytes": None, "path": row["image"]})} for row in rows]


def _mask(file: File) -> bytes:
    image = decode(file, settings()["short_side"], settings()["levels"])
    classes = largest_logits(tiled_logits(image, settings()["tile"], _logits), *geometry(file)[:2])
    return mask_file(classes, settings()["mask_values"], settings()["are_colours"])


def _logits(tiles: np.ndarray) -> np.ndarray:
    return run({"pixel_values": normalise(list(tiles), **settings()["input"])})["logits"]
