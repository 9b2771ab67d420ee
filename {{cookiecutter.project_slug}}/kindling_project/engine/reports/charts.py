"""The geometry of the pages' charts. templates/figures.html draws them."""

import math
from typing import Any

import numpy as np

Lines = dict[str, list[tuple[float, float]]]
MOST_CLASSES = 200


def curves(history: list[dict[str, float]]) -> dict[str, Any]:
    found: dict[str, Lines] = {}
    for row in history:
        for key, value in row.items():
            if key not in ("step", "epoch") and "baseline" not in key:
                split, _, name = key.rpartition("/")
                found.setdefault(name, {}).setdefault(split, []).append((row["step"], value))
    return {name: chart for name, lines in found.items() if (chart := line_chart(lines))}


def line_chart(lines: Lines) -> dict[str, Any] | None:
    """The lines' points within a box of 280 by 150, and the values at its edges."""
    lines = {name: [p for p in line if math.isfinite(p[1])] for name, line in lines.items()}
    if not any(lines.values()):
        return None
    steps, values = zip(*(point for line in lines.values() for point in line), strict=True)
    first, last, low, high = min(0, *steps), max(steps), min(values), max(values)
    points = {
        name: [
            f"{280 * (step - first) / (last - first or 1):.1f},"
            f"{150 * (high - value) / (high - low or 1):.1f}"
            for step, value in line[:: 1 + len(line) // 1000]
        ]
        for name, line in lines.items()
        if line
    }
    return {"lines": points, "first": first, "last": last, "low": low, "high": high}


def confusion(truth: np.ndarray, chosen: np.ndarray, names: list[str]) -> dict[str, Any]:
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
