"""from usage import predict

predict([{"image": "photo.jpg"}])
"""

from typing import Any

from .model import answers, run, settings
from .pictures import normalised, square


def predict(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    seen = settings()["input"]
    images = normalised([square(row["image"], seen) for row in rows], seen)
    return answers(run({"pixel_values": images}, "AutoModelForImageClassification")["logits"])
