"""Looks for a table's columns that give the target away."""

import numpy as np
import pandas as pd

from ..errors import listing, setting

#: A share of the target explained that honest columns seldom reach.
SUSPICIOUS = 0.995


def find_leaks(
    numbers: dict[str, np.ndarray], codes: dict[str, np.ndarray], target: np.ndarray
) -> list[dict[str, object]]:
    """Single columns that predict the target, and sums of columns that make a numeric one."""
    if len(target) < 40 or target.min() == target.max():
        return []
    leaks: list[list[str]] = [
        [name]
        for name, values in (numbers | codes).items()
        if _explained_by_neighbour(values, target) > SUSPICIOUS
    ]
    honest = {name: np.nan_to_num(v) for name, v in numbers.items() if [name] not in leaks}
    if target.dtype.kind == "f" and 0 < len(honest) < len(target) / 5:
        leaks += filter(None, [_linear_terms(honest, target)])
    return [
        {
            "columns": names,
            "message": f"{listing(names)} can give the target away. If that will not be known "
            f"when you predict, set {setting('data.columns.ignore', names)}.",
        }
        for names in leaks
    ]


def _explained_by_neighbour(values: np.ndarray, target: np.ndarray) -> float:
    """How much better than chance a row's target is told by the row with the next value."""
    shuffled = np.random.default_rng(0).permutation(len(target))
    ordered = target[shuffled[np.argsort(values[shuffled], kind="stable")]]
    if target.dtype.kind == "f":
        return 1 - np.mean(np.diff(ordered) ** 2) / (2 * target.var())
    chance = 1 - (pd.Series(target).value_counts(normalize=True) ** 2).sum()
    unavoidable = len(np.unique(target)) - 1
    if unavoidable > len(target) / 5:
        return 0.0
    return 1 - (np.count_nonzero(np.diff(ordered)) - unavoidable) / len(target) / chance


def _linear_terms(columns: dict[str, np.ndarray], target: np.ndarray) -> list[str]:
    matrix = np.stack([(v - v.mean()) / (v.std() or 1) for v in columns.values()], axis=1)
    centred = (target - target.mean()) / target.std()
    weights = np.linalg.lstsq(matrix, centred)[0]
    if np.mean((matrix @ weights - centred) ** 2) > 1e-4:
        return []
    return [name for name, weight in zip(columns, weights, strict=True) if abs(weight) > 0.01]
