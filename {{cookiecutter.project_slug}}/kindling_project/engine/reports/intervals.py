"""How far a score could move with another sample of test rows: a 95% bootstrap interval.

Rows that belong together, as a group's do, are drawn together. A large split is drawn in part, and
the spread scaled down to its size.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

#: A draw has at most this many rows, and this many values in any one output.
MOST_ROWS, MOST_VALUES = 20_000, 4_000_000
#: Scores that cannot pass 1.
SHARES = ("accuracy", "f1", "auroc", "precision", "recall", "r2", "map", "map_50", "map_75")
#: Past the least number of draws, drawing stops when the time is spent.
LEAST_DRAWS, MOST_DRAWS, SECONDS = 20, 500, 1.0


def bootstrap(
    score: Callable[[dict[str, Any]], dict[str, Any]],
    outputs: dict[str, Any],
    scores: dict[str, float],
    clusters: np.ndarray,
    loss_terms: np.ndarray,
) -> dict[str, tuple[float, float]]:
    """`clusters` and `loss_terms` have an entry for each row of `outputs`."""
    order = np.argsort(clusters, kind="stable")
    starts, sizes = np.unique(clusters[order], return_index=True, return_counts=True)[1:]
    if len(sizes) < 2:
        return {}
    tensors = [values for values in outputs.values() if isinstance(values, Tensor)]
    largest = max([1, *(values.numel() for values in tensors)])
    count = max(2, round(len(sizes) * min(1, MOST_ROWS / len(order), MOST_VALUES / largest)))
    generator = np.random.default_rng(0)
    draws = []
    end = time.monotonic() + SECONDS
    for number in range(MOST_DRAWS):
        if number >= LEAST_DRAWS and time.monotonic() > end:
            break
        chosen = generator.integers(len(sizes), size=count)
        cluster = np.repeat(np.arange(count), sizes[chosen])
        firsts = sizes[chosen].cumsum() - sizes[chosen]
        rows = order[(starts[chosen] - firsts)[cluster] + np.arange(len(cluster))]
        drawn = {name: _take(values, rows) for name, values in outputs.items()}
        drawn["cluster"] = cluster.tolist()
        if "losses" in drawn:
            drawn["loss"] = np.average(drawn["losses"].numpy(), weights=loss_terms[rows])
        with suppress(ValueError, ZeroDivisionError):  # a draw may lack what a metric needs
            draws.append({"loss": drawn["loss"]} | score(drawn))
    intervals = {}
    for name, value in scores.items():
        values = np.array([float(draw[name]) for draw in draws if name in draw])
        values = values[np.isfinite(values)]
        if len(values) >= LEAST_DRAWS / 2 and values.std() > 1e-12:
            offsets = (values - values.mean()) * np.sqrt(count / len(sizes))
            # Few draws do not reach into the tails, so their deviation gives the ends.
            few = 1.96 * offsets.std(ddof=1) * np.array([-1, 1])
            low, high = value + (
                np.quantile(offsets, [0.025, 0.975]) if len(values) >= 200 else few
            )
            ceiling = 1 if name in SHARES else np.inf
            intervals[name] = max(low, 0) if values.min() >= 0 else low, min(high, ceiling)
    return intervals


def _take(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, list):
        return [values[row] for row in rows.tolist()]
    return values[rows] if isinstance(values, Tensor | np.ndarray) else values
