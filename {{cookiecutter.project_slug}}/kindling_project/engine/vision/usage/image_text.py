"""from usage import predict

predict([{"image": "photo.jpg", "text": "What is this?"}])
"""

from ...exports.runtime import Row, answers, load, row_by_row, run, settings
from ..pixels import evaluation_input


@row_by_row
def predict(rows: list[Row]) -> list[Row]:
    paths = [row["image"] for row in rows]
    texts = [row["text"].strip() for row in rows]
    inputs = load("AutoTokenizer")(texts, padding=True, truncation=True, return_tensors="np")
    inputs["pixel_values"] = evaluation_input(paths, settings()["input"], settings()["levels"])
    return answers(run(inputs)["logits"])
