"""from usage import predict

predict([{"image": "photo.jpg"}])
"""

from ...exports.runtime import Row, answers, row_by_row, run, settings
from ..pixels import evaluation_input


@row_by_row
def predict(rows: list[Row]) -> list[Row]:
    paths = [row["image"] for row in rows]
    images = evaluation_input(paths, settings()["input"], settings()["levels"])
    return answers(run({"pixel_values": images}, "AutoModelForImageClassification")["logits"])
