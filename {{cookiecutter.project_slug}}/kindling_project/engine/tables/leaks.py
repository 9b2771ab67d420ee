"""Looks for a table's columns that give the target away."""

import numpy as np
import pandas as pd

from ..errors import listing, setting

#: A column that explains more than this fraction of the target is suspected of leaking it.
SUSPICIOUS = 0.995


def find_leaks(
    numbers: dict[str, np.ndarray], codes: dict[str, np.ndarray], target: np.ndarray
) -> list[dict[str, object]]:
    """Finds single columns that predict the target, and weighted sums that give a numeric one."""
    if len(target) < 40 or target.min() == target.max():
        return []
    leaks: list[list[str]] = [
        [name]
        for name, values in (numbers | codes).items()
        if _explained_by_neighbour(values, target) > SUSPICIOUS
    ]
    remaining = {
        name: np.nan_to_num(values) for name, values in numbers.items() if [name] not in leaks
    }
    if target.dtype.kind == "f" and 0 < len(remaining) < len(target) / 5:
        terms = _linear_terms(remaining, target)
        if terms:
            leaks.append(terms)
    return [
        {
            "columns": names,
            "message": f"{listing(names)} can give the target away. If that will not be known "
            f"when you predict, set {setting('data.columns.ignore', names)}.",
        }
        for names in leaks
    ]


def _explained_by_neighbour(values: np.ndarray, target: np.ndarray) -> float:
    """Measures how well a row's target is predicted by the row with the next value in a column.

    The result is 0 for no better than chance, and 1 for a perfect prediction.
    """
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
    """Returns the columns whose weighted sum is the target, if there are any."""
    standardised = [(values - values.mean()) / (values.std() or 1) for values in columns.values()]
    matrix = np.stack(standardised, axis=1)
    centred = (target - target.mean()) / target.std()
    weights = np.linalg.lstsq(matrix, centred)[0]
    if np.mean((matrix @ weights - centred) ** 2) > 1e-4:
        return []
    return [name for name, weight in zip(columns, weights, strict=True) if abs(weight) > 0.01]
