"""from usage import predict

# One series' latest rows, oldest first, one for each step. A named label column is called "label".
predict([{"demand": 118.2}, {"demand": None}, {"demand": 121.0}], series="north")
"""

import numpy as np

from ...exports.columns import numbers
from ...exports.runtime import Row, run, settings
from ...sources.names import category_key


def predict(rows: list[Row], series: str = "") -> dict[str, list[float]]:
    names, lookback, outputs = (settings()[key] for key in ("columns", "lookback", "outputs"))
    means, deviations = np.array(
        settings()["scales"].get(category_key(series), settings()["other_scale"])
    )
    known = np.stack([numbers(rows[-lookback:], name) for name in names], axis=1)
    history = np.full((1, lookback, len(names)), np.nan, np.float32)
    history[0, -len(known) :] = (known - means) / deviations
    future = run({"history": history})["forecast"][0] * deviations[:outputs] + means[:outputs]
    return {
        name.removeprefix("feature:"): own
        for name, own in zip(names, future.T.tolist(), strict=False)
    }
