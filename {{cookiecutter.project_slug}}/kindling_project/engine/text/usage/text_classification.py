"""from usage import predict

predict([{"text": "Where is my card?"}])
"""

from ...exports.runtime import Row, answers, load, row_by_row, run, settings


@row_by_row
def predict(rows: list[dict[str, str]]) -> list[Row]:
    roles = [role for role in ("text", "text_pair") if role in settings()["inputs"]]
    texts = [[row[role].strip() for row in rows] for role in roles]
    inputs = load("AutoTokenizer")(*texts, padding=True, truncation=True, return_tensors="np")
    return answers(run(inputs, "AutoModelForSequenceClassification")["logits"])
