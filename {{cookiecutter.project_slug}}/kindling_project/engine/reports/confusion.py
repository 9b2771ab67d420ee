"""The confusion matrix of a classifier. templates/figures.html draws it."""

from typing import TypedDict

import numpy as np

MAX_CLASSES = 200


class Cell(TypedDict):
    #: The positions of the true class and of the predicted one, among the classes that are shown.
    y: int
    x: int
    count: int
    #: The count as a fraction of the true class's rows.
    fraction: float


def confusion(truth: np.ndarray, chosen: np.ndarray, names: list[str]) -> dict[str, object]:
    """Returns the cells that are not empty, for the MAX_CLASSES classes with the most errors."""
    pairs, counts = np.unique(np.stack([truth, chosen], 1), axis=0, return_counts=True)
    rows = np.bincount(truth, minlength=len(names))
    wrong = pairs[:, 0] != pairs[:, 1]
    errors = np.bincount(pairs[wrong].ravel(), counts[wrong].repeat(2), len(names))
    present = np.unique(pairs)
    most_errors_first = present[np.argsort(-errors[present], kind="stable")]
    shown = np.sort(most_errors_first[:MAX_CLASSES]).tolist()
    place = {label: number for number, label in enumerate(shown)}
    cells = [
        Cell(y=place[true], x=place[predicted], count=count, fraction=count / rows[true])
        for (true, predicted), count in zip(pairs.tolist(), counts.tolist(), strict=True)
        if true in place and predicted in place
    ]
    mistakes = [cell for cell in cells if cell["x"] != cell["y"]]
    commonest = sorted(mistakes, key=lambda cell: -cell["count"])
    return {
        "names": [names[label] for label in shown],
        "cells": cells,
        "commonest": commonest[:10],
        "hidden": len(present) - len(shown),
    }
