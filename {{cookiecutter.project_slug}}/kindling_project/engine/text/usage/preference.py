"""from usage import predict

# In place of a "prompt", a row may have "messages" and "tools".
predict([{"prompt": "Where is my card?"}])
"""

from ...exports.runtime import Row, row_by_row, settings
from .causal_lm import generate


@row_by_row
def predict(rows: list[Row]) -> list[dict[str, str]]:
    if settings()["continues_text"]:
        rows = [{"text": row["prompt"]} for row in rows]
    return [{"prediction": generate(row)} for row in rows]
