"""from usage import predict

# Each bbox is x, y, width and height, in the pixels of the upright image.
predict([{"image": "photo.jpg"}])
"""

import numpy as np

from ...exports.runtime import Row, row_by_row, run, settings, sigmoid, softmax
from ...vision.pixels import File, decode, geometry, normalise
from ..canvas import fitting_scales, paint, short_side


@row_by_row
def predict(rows: list[Row]) -> list[Row]:
    return [{"prediction": _detect(row["image"])} for row in rows]


def _detect(path: str) -> list[Row]:
    file = File(bytes=None, path=path)
    width, height, _ = geometry(file)
    size = np.array([width, height])
    canvas = np.array(settings()["canvas"])
    long_side = settings()["size"]

    image = decode(file, short_side((width, height), long_side), settings()["levels"])
    [scale] = fitting_scales(size[None], canvas, long_side)
    painted = np.empty((*canvas[::-1], 3), np.uint8)
    paint(painted, image, scale * size, np.zeros(2))

    inputs = {"pixel_values": normalise([painted], **settings()["input"])}
    outputs = run(inputs, "AutoModelForObjectDetection")
    outputs = {name: values[0] for name, values in outputs.items()}
    if "pred_boxes" in outputs:  # A transformers detector does not rank its own boxes.
        outputs = _likeliest(outputs["logits"], outputs["pred_boxes"] * np.tile(canvas, 2))

    corners = (outputs["boxes"] / scale).clip(0, np.tile(size, 2)).tolist()
    detections = []
    for box, index, score in zip(corners, outputs["classes"], outputs["scores"], strict=True):
        left, top, right, bottom = box
        if score > settings()["min_score"] and right > left and bottom > top:
            label = settings()["labels"][index]
            bbox = [left, top, right - left, bottom - top]
            detections.append({"label": label, "score": float(score), "bbox": bbox})
    return detections


def _likeliest(logits: np.ndarray, centres_and_sides: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the 100 likeliest pairs of a box and a class. The boxes become corners."""
    num_classes = len(settings()["labels"])
    has_background = logits.shape[1] > num_classes
    probabilities = softmax(logits)[:, :-1] if has_background else sigmoid(logits)
    queries, classes = np.divmod(np.argsort(-probabilities, axis=None)[:100], num_classes)
    centres, sides = np.split(centres_and_sides, 2, 1)
    boxes = np.hstack([centres - sides / 2, centres + sides / 2])[queries]
    return {"boxes": boxes, "classes": classes, "scores": probabilities[queries, classes]}
