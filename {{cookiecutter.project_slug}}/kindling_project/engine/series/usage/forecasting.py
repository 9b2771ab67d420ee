"""from usage import predict

# Give the latest rows of one series, oldest first, with one row for each time step.
# If the config named a label column, call that column "label" here.
predict([{"demand": 118.2}, {"demand": None}, {"demand": 121.0}], series="north")
"""

import numpy as np

from ...exports.columns import numbers
from ...exports.runtime import Row, run, settings
from ...sources.names import category_key


def predict(rows: list[Row], series: str = "") -> dict[str, list[float]]:
    names = settings()["columns"]
    lookback = settings()["lookback"]
    outputs = settings()["outputs"]
    scale = settings()["scales"].get(category_key(series), settings()["other_scale"])
    means, deviations = np.array(scale)

    known = np.stack([numbers(rows[-lookback:], name) for name in names], axis=1)
    history = np.full((1, lookback, len(names)), np.nan, np.float32)
    history[0, -len(known) :] = (known - means) / deviations
    forecast = run({"history": history})["forecast"][0]
    forecast = forecast * deviations[:outputs] + means[:outputs]
    targets = [name.removeprefix("feature:") for name in names[:outputs]]
    return dict(zip(targets, forecast.T.tolist(), strict=False))
