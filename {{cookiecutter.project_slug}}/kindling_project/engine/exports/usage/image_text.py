"""from usage import predict

predict([{"image": "photo.jpg", "text": "What is this?"}])
"""

from typing import Any

from .model import answers, load, run, settings
from .pictures import normalised, square


def predict(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    seen, texts = settings()["input"], [row["text"].strip() for row in rows]
    inputs = load("AutoTokenizer")(texts, padding=True, truncation=True, return_tensors="np")
    inputs["pixel_values"] = normalised([square(row["image"], seen) for row in rows], seen)
    return answers(run(inputs)["logits"])
