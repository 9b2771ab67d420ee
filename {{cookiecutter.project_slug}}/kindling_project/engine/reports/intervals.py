"""Estimates how far a score could move with other test rows, as a 95% bootstrap interval.

The rows of a cluster, such as a group, are drawn together. From a large split, each draw takes only
a subsample, and the spread of the scores is then scaled down to the split's full size.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import SupportsFloat

import numpy as np
from torch import Tensor

from ..modules.outputs import Outputs

#: A draw has at most this many rows, and this many values in any one output.
MOST_ROWS = 20_000
MOST_VALUES = 4_000_000
#: These scores cannot exceed 1.
AT_MOST_ONE: tuple[str, ...] = (
    "accuracy",
    "f1",
    "auroc",
    "precision",
    "recall",
    "r2",
    "map",
    "map_50",
    "map_75",
)
AT_MOST_ONE += ("miou", "dice", "ndcg", "mrr")
#: After LEAST_DRAWS draws, drawing stops as soon as SECONDS have passed.
LEAST_DRAWS = 20
MOST_DRAWS = 500
SECONDS = 1.0


def bootstrap(
    score: Callable[[Outputs], Mapping[str, SupportsFloat]],
    outputs: Outputs,
    scores: dict[str, float],
    clusters: np.ndarray,
    loss_terms: np.ndarray,
) -> dict[str, tuple[float, float]]:
    """Returns the low and the high end of each score's interval, if its draws vary.

    `clusters` and `loss_terms` have an entry for each row of `outputs`.
    """
    order = np.argsort(clusters, kind="stable")
    starts, sizes = np.unique(clusters[order], return_index=True, return_counts=True)[1:]
    if len(sizes) < 2:
        return {}
    tensors = [values for values in outputs.values() if isinstance(values, Tensor)]
    largest = max([1, *(values.numel() for values in tensors)])
    fraction = min(1, MOST_ROWS / len(order), MOST_VALUES / largest)
    count = max(2, round(len(sizes) * fraction))  # Each draw has this many clusters.

    generator = np.random.default_rng(0)
    draws = []
    end = time.monotonic() + SECONDS
    for number in range(MOST_DRAWS):
        if number >= LEAST_DRAWS and time.monotonic() > end:
            break
        chosen = generator.integers(len(sizes), size=count)
        # Lay the chosen clusters end to end. A row's shift leads back to its place in `order`.
        cluster = np.repeat(np.arange(count), sizes[chosen])
        starts_in_draw = sizes[chosen].cumsum() - sizes[chosen]
        shifts = (starts[chosen] - starts_in_draw)[cluster]
        rows = order[shifts + np.arange(len(cluster))]
        drawn: Outputs = {name: _take(values, rows) for name, values in outputs.items()}
        drawn["cluster"] = cluster.tolist()
        if "losses" in drawn:
            drawn["loss"] = np.average(drawn["losses"].numpy(), weights=loss_terms[rows])
        with suppress(ValueError, ZeroDivisionError):  # A draw may lack what a metric needs.
            draws.append({"loss": drawn["loss"], **score(drawn)})

    intervals = {}
    for name, value in scores.items():
        values = np.array([float(draw[name]) for draw in draws if name in draw])
        values = values[np.isfinite(values)]
        if len(values) >= LEAST_DRAWS / 2 and values.std() > 1e-12:
            offsets = (values - values.mean()) * np.sqrt(count / len(sizes))
            low, high = value + _central_95_percent(offsets)
            if values.min() >= 0:
                low = max(low, 0)
            if name in AT_MOST_ONE:
                high = min(high, 1)
            intervals[name] = low, high
    return intervals


def _central_95_percent(offsets: np.ndarray) -> np.ndarray:
    if len(offsets) >= 200:
        return np.quantile(offsets, [0.025, 0.975])
    # So few draws do not reach into the tails, so the ends come from their standard deviation.
    return 1.96 * offsets.std(ddof=1) * np.array([-1, 1])


def _take(values: object, rows: np.ndarray) -> object:
    if isinstance(values, list):
        return [values[row] for row in rows.tolist()]
    return values[rows] if isinstance(values, Tensor | np.ndarray) else values
