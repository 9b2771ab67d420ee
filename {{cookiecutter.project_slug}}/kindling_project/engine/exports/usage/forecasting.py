"""from usage import predict

# One series' latest rows, oldest first, one for each step. A named label column is called "label".
predict([{"demand": 118.2}, {"demand": None}, {"demand": 121.0}], series="north")
"""

from typing import Any

import numpy as np

from .model import run, settings
from .tables import folded, numbers


def predict(rows: list[dict[str, Any]], series: str = "") -> dict[str, list[float]]:
    names, lookback, outputs = (settings()[key] for key in ("columns", "lookback", "outputs"))
    means, deviations = np.array(
        settings()["scales"].get(folded(series), settings()["other_scale"])
    )
    known = np.stack([numbers(rows[-lookback:], name) for name in names], axis=1)
    history = np.full((1, lookback, len(names)), np.nan, np.float32)
    history[0, -len(known) :] = (known - means) / deviations
    future = run({"history": history})["forecast"][0] * deviations[:outputs] + means[:outputs]
    return {
        name.removeprefix("feature:"): own
        for name, own in zip(names, future.T.tolist(), strict=False)
    }
