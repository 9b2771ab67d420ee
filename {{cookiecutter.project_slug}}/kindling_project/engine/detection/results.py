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
    found: dict[str, Tensor], batch: Columns, min_score: float
) -> list[np.ndarray]:
    """Returns [boxes, 6] for each image: the corners, the class and the score of each box."""
    corners = found["boxes"].clamp(min=0) / batch["scale"][:, None, None]
    corners = corners.minimum(batch["size"].tile(2)[:, None])
    boxes = torch.cat([corners, found["classes"][..., None], found["scores"][..., None]], 2)
    kept = (found["scores"] > min_score) & (corners[..., 2:] > corners[..., :2]).all(2)
    return [own[mask] for own, mask in zip(boxes.cpu().numpy(), kept.cpu().numpy(), strict=True)]


def prediction_columns(found: list[np.ndarray], batch: Columns, stats: Stats) -> Columns:
    """`bbox` is x, y, width and height. The ids are those of the input's COCO file, if any."""
    names, identity = stats["labels"], Target("classes").identity
    rows = []
    for boxes, coco in zip(found, batch["coco"], strict=True):
        ids = stats["category_ids"]
        if given := {identity(name): id_ for name, id_ in coco.get("category_ids", {}).items()}:
            ids = [given.get(identity(name), -1) for name in names]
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
    """predict.py's rows as the list that COCO's tools score. An image with no id gets its name."""
    count, separator = 0, b""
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
