"""Turns a detector's output into boxes on the original images, and into predictions."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ..files import replacing
from ..preprocessing.rows import Columns, Stats
from ..preprocessing.targets import Target

BOX = pa.struct(
    {
        "label": pa.string(),
        "category_id": pa.int64(),
        "score": pa.float64(),
        "bbox": pa.list_(pa.float64()),
    }
)


def in_original_pixels(
    detections: dict[str, Tensor], batch: Columns, min_score: float
) -> list[np.ndarray]:
    """Returns [boxes, 6] for each image: the corners, the class and the score of each box."""
    classes, scores = detections["classes"], detections["scores"]
    corners = detections["boxes"].clamp(min=0) / batch["scale"][:, None, None]
    corners = corners.minimum(batch["size"].tile(2)[:, None])
    boxes = torch.cat([corners, classes[..., None], scores[..., None]], 2)
    kept = (scores > min_score) & (corners[..., 2:] > corners[..., :2]).all(2)
    images = zip(boxes.cpu().numpy(), kept.cpu().numpy(), strict=True)
    return [image_boxes[mask] for image_boxes, mask in images]


def prediction_columns(detections: list[np.ndarray], batch: Columns, stats: Stats) -> Columns:
    """Returns the columns `prediction` and `image_id` for the boxes from `in_original_pixels`.

    A box's `bbox` is x, y, width and height. If the input is a COCO file, its ids are used.
    """
    names = stats["labels"]
    identity = Target("classes").identity
    rows = []
    for boxes, coco in zip(detections, batch["coco"], strict=True):
        ids = stats["category_ids"]
        input_ids = {identity(name): id_ for name, id_ in coco.get("category_ids", {}).items()}
        if input_ids:
            ids = [input_ids.get(identity(name), -1) for name in names]
        rows.append(
            [
                (names[int(kind)], int(ids[int(kind)]), score, [x, y, right - x, bottom - y])
                for x, y, right, bottom, kind, score in boxes.tolist()
            ]
        )
    image_ids = [json.dumps(coco["image_id"]) if coco else None for coco in batch["coco"]]
    return {
        "prediction": pa.array(rows, pa.list_(BOX)),
        "image_id": pa.array(image_ids, pa.string()),
    }


def write_coco_results(path: Path, tables: Iterable[pa.Table]) -> int:
    """Writes predictions as the JSON list that COCO's tools score, and returns the image count.

    An image with no COCO id gets its name as its id.
    """
    count = 0
    separator = b""
    with replacing(path) as file:
        file.write(b"[")
        for row in (row for table in tables for row in table.to_pylist()):
            image_id = json.loads(row["image_id"]) if row.get("image_id") else row["row"]
            count += 1
            for box in row.get("prediction") or []:
                record = {"image_id": image_id, "file_name": row["row"], **box}
                file.write(separator + json.dumps(record).encode())
                separator = b",\n"
        file.write(b"]\n")
    return count
