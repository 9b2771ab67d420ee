"""from usage import predict

# Give plain numbers, and dates in ISO format.
predict([{"age": 41, "plan": "basic", "joined": "2024-05-01"}])
"""

import numpy as np
import pandas as pd

from ...exports.columns import column, numbers
from ...exports.runtime import Row, answers, row_by_row, run, settings
from ...sources.names import category_key
from ..dates import date_parts


@row_by_row
def predict(rows: list[Row]) -> list[Row]:
    inputs = {"numbers": _centred_numbers(rows), "categories": _embedding_indices(rows)}
    return answers(run(inputs)["logits"])


def _centred_numbers(rows: list[Row]) -> np.ndarray:
    values = [numbers(rows, name) for name in settings()["numbers"]]
    for name in settings()["dates"]:
        values += date_parts(pd.to_datetime(column(rows, name), format="ISO8601", utc=True))
    centred = np.array(values, float).reshape(-1, len(rows)).T - settings()["centres"]
    return centred.astype(np.float32)


def _embedding_indices(rows: list[Row]) -> np.ndarray:
    """Looks up each category. A column's codes are its known values, then missing, then other."""
    indices = []
    first_code = 0
    for name, known in settings()["categories"].items():
        codes = {value: code for code, value in enumerate([*known, None], first_code)}
        other = first_code + len(codes)
        cells = [cell and category_key(cell) for cell in column(rows, name)]
        indices.append([settings()["embeddings"][codes.get(cell, other)] for cell in cells])
        first_code = other + 1
    return np.array(indices, np.int64).reshape(-1, len(rows)).T
