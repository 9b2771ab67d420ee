"""from usage import predict

predict([{"age": 41, "plan": "basic", "joined": "2024-05-01"}])  # plain numbers and ISO dates
"""

import numpy as np
import pandas as pd

from ...exports.columns import column, numbers
from ...exports.runtime import Row, answers, run, settings
from ...sources.names import category_key
from ..dates import date_parts


def predict(rows: list[Row]) -> list[Row]:
    values = [numbers(rows, name) for name in settings()["numbers"]]
    for name in settings()["dates"]:
        values += date_parts(pd.to_datetime(column(rows, name), format="ISO8601", utc=True))
    codes, start = [], 0
    for name, known in settings()["categories"].items():  # its values, then missing, then other
        index = {value: start + code for code, value in enumerate([*known, None])}
        cells = [cell and category_key(cell) for cell in column(rows, name)]
        codes.append(
            [settings()["embeddings"][index.get(cell, start + len(index))] for cell in cells]
        )
        start += len(index) + 1
    centred = np.array(values, float).reshape(-1, len(rows)).T - settings()["centres"]
    categories = np.array(codes, np.int64).reshape(-1, len(rows)).T
    return answers(run({"numbers": centred.astype(np.float32), "categories": categories})["logits"])
