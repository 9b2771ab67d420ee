"""from usage import predict

predict([{"age": 41, "plan": "basic", "joined": "2024-05-01"}])  # plain numbers and ISO dates
"""

from typing import Any

import numpy as np
import pandas as pd

from .model import answers, run, settings
from .tables import column, folded, is_missing, numbers


def predict(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    values = [numbers(rows, name) for name in settings()["numbers"]]
    for name in settings()["dates"]:
        cells = [None if is_missing(cell) else cell for cell in column(rows, name)]
        dates = pd.to_datetime(cells, format="ISO8601", utc=True)
        days = (dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
        values += [days, dates.month, dates.day, dates.day_of_week, dates.hour]
    codes, start = [], 0
    for name, known in settings()["categories"].items():  # its values, then missing, then other
        index = {value: start + code for code, value in enumerate([*known, None])}
        cells = [None if is_missing(cell) else folded(cell) for cell in column(rows, name)]
        codes.append(
            [settings()["embeddings"][index.get(cell, start + len(index))] for cell in cells]
        )
        start += len(index) + 1
    centred = np.array(values, float).reshape(-1, len(rows)).T - settings()["centres"]
    categories = np.array(codes, np.int64).reshape(-1, len(rows)).T
    return answers(run({"numbers": centred.astype(np.float32), "categories": categories})["logits"])
