"""from usage import predict

predict([{"image": "photo.jpg"}])  # bbox is x, y, width and height, in the upright image's pixels
"""

from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps

from .model import run, settings, softmax
from .pictures import normalised, read


def predict(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"prediction": _detect(row["image"])} for row in rows]


def _detect(path: Any) -> list[dict[str, Any]]:
    with Image.open(path) as image:
        size = np.array(ImageOps.exif_transpose(image).size)
    canvas = np.array(settings()["canvas"])
    long_side = settings()["size"]
    labels = settings()["labels"]
    pixels = read(path, max(1, round(long_side * size.min() / size.max())))
    scale = min(long_side / size.max(), *(canvas / size))
    zoom = scale * size / pixels.shape[1::-1]
    matrix = np.column_stack([np.diag(zoom), (zoom - 1) / 2])
    painted = cv2.warpAffine(pixels, matrix, canvas.tolist(), borderValue=(114, 114, 114))
    inputs = {"pixel_values": normalised([painted], settings()["input"])}
    found = {name: values[0] for name, values in run(inputs, "AutoModelForObjectDetection").items()}
    if "pred_boxes" in found:  # a transformers detector, which ranks nothing itself
        logits = found["logits"]
        centres, sides = np.split(found["pred_boxes"] * np.tile(canvas, 2), 2, 1)
        probabilities = (
            softmax(logits)[:, :-1] if logits.shape[1] > len(labels) else 1 / (1 + np.exp(-logits))
        )
        queries, classes = np.divmod(np.argsort(-probabilities, axis=None)[:100], len(labels))
        boxes = np.hstack([centres - sides / 2, centres + sides / 2])[queries]
        found = {"boxes": boxes, "classes": classes, "scores": probabilities[queries, classes]}
    corners = (found["boxes"] / scale).clip(0, np.tile(size, 2)).tolist()
    return [
        {"label": labels[kind], "score": float(score), "bbox": [x, y, right - x, bottom - y]}
        for (x, y, right, bottom), kind, score in zip(
            corners, found["classes"], found["scores"], strict=True
        )
        if score > settings()["min_score"] and right > x and bottom > y
    ]
