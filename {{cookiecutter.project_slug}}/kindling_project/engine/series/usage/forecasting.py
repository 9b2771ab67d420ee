"""from usage import predict

# Give the latest rows of one series, oldest first, with one row for each time step. For columns
# whose future is known, add rows for the steps to forecast, with no value to forecast in them.
predict([{"time": "2025-03-01 00:00", "demand": 118.2}], series="north")
"""

import numpy as np
import pandas as pd

from ...exports.columns import column, numbers
from ...exports.runtime import Row, by_role, run, settings
from ...sources.names import category_key
from ..inputs import calendar_features, future_times, to_business_time


def predict(rows: list[Row], series: str = "") -> list[Row]:
    stats, rows = settings(), list(map(by_role, rows))
    lookback, horizon, outputs = stats["lookback"], stats["horizon"], stats["outputs"]
    means, deviations = np.array(stats["scales"].get(category_key(series), stats["other_scale"]))
    values = (_values(rows) - means) / deviations
    last = np.flatnonzero(~np.isnan(values[:, :outputs]).all(1))[-1]
    padded = np.pad(values, ((lookback, horizon), (0, 0)), constant_values=np.nan)
    window = padded[None, last + 1 : last + 1 + lookback + horizon].astype(np.float32)

    time, inputs = _time(rows[last]["time"]), {"history": window[:, :lookback]}
    if "known" in stats:
        known = window[:, lookback:, stats["known"]]
        if np.isnan(known).any():
            raise ValueError(f"The forecast needs the known inputs of the next {horizon} steps.")
        calendar = calendar_features(np.array([time + stats["step"]]), stats)
        inputs["ahead"] = np.concatenate([known, calendar], 2)
    floors = np.where(stats.get("never_negative", False), 0, -np.inf)
    results = {
        name.replace("forecast", "prediction"): np.maximum(
            own[0] * deviations[:outputs] + means[:outputs], floors
        )
        for name, own in run(inputs).items()
    }
    targets = [
        stats["column_names"].get(name, name.removeprefix("feature:")) for name in stats["columns"]
    ]
    return [
        {"series": series or None, "target": targets[number], "time": when}
        | {name: float(own[step, number]) for name, own in results.items()}
        for number in range(outputs)
        for step, when in enumerate(future_times(time, stats))
    ]


def _values(rows: list[Row]) -> np.ndarray:
    values = [numbers(rows, name) for name in settings()["columns"]]
    for name, levels in settings().get("levels", {}).items():
        keys = [cell and category_key(cell) for cell in column(rows, name)]
        values += [np.array([key == level if key else np.nan for key in keys]) for level in levels]
    return np.array(values, float).T


def _time(cell: object) -> float:
    if not settings()["dates"]:
        return float(str(cell))
    time = np.array([pd.to_datetime(str(cell), utc=True).timestamp()])
    return float((to_business_time(time) if settings().get("business_days") else time)[0])
