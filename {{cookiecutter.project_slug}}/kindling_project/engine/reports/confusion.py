"""The confusion matrix of a classifier. templates/figures.html draws it."""

import numpy as np

MOST_CLASSES = 200


def confusion(truth: np.ndarray, chosen: np.ndarray, names: list[str]) -> dict[str, object]:
    """The cells that are not empty. Of very many classes, those with the most errors."""
    pairs, counts = np.unique(np.stack([truth, chosen], 1), axis=0, return_counts=True)
    rows = np.bincount(truth, minlength=len(names))
    wrong = pairs[:, 0] != pairs[:, 1]
    errors = np.bincount(pairs[wrong].ravel(), counts[wrong].repeat(2), len(names))
    present = np.unique(pairs)
    shown = np.sort(present[np.argsort(-errors[present], kind="stable")[:MOST_CLASSES]]).tolist()
    place = {label: number for number, label in enumerate(shown)}
    cells = [
        {"y": place[a], "x": place[b], "count": count, "share": count / rows[a]}
        for (a, b), count in zip(pairs.tolist(), counts.tolist(), strict=True)
        if a in place and b in place
    ]
    commonest = sorted(
        (cell for cell in cells if cell["x"] != cell["y"]), key=lambda c: -c["count"]
    )
    return {
        "names": [names[label] for label in shown],
        "cells": cells,
        "commonest": commonest[:10],
        "hidden": len(present) - len(shown),
    }
