"""from usage import predict

predict([{"image": "photo.jpg"}])  # bbox is x, y, width and height, in the upright image's pixels
"""

import numpy as np

from ...exports.runtime import Row, run, settings, softmax
from ...vision.pixels import File, decode, geometry, normalise
from ..canvas import fitting_scales, paint, short_side


def predict(rows: list[Row]) -> list[Row]:
    return [{"prediction": _detect(row["image"])} for row in rows]


def _detect(path: str) -> list[Row]:
    file = File(bytes=None, path=path)
    width, height, _ = geometry(file)
    size, canvas = np.array([width, height]), np.array(settings()["canvas"])
    long_side, labels = settings()["size"], settings()["labels"]
    image = decode(file, short_side((width, height), long_side), settings()["levels"])
    [scale] = fitting_scales(size[None], canvas, long_side)
    painted = np.empty((*canvas[::-1], 3), np.uint8)
    paint(painted, image, scale * size, np.zeros(2))
    inputs = {"pixel_values": normalise([painted], **settings()["input"])}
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
