"""report.html: a run's scores and curves."""

import csv
import math
from pathlib import Path
from typing import Any

from ..files import read_json
from .pages import write_page


def read_history(path: Path) -> list[dict[str, float]]:
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def report_run(folder: Path, warnings: list[str]) -> None:
    scores, history = read_json(folder / "metrics.json"), read_history(folder / "history.csv")
    names = dict.fromkeys(key.partition("/")[2] for key in scores)
    curves: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for row in history:
        for key, value in row.items():
            if key not in ("step", "epoch") and math.isfinite(value):
                split, _, name = key.rpartition("/")
                curves.setdefault(name, {}).setdefault(split, []).append((row["step"], value))
    charts = {name: _chart(lines) for name, lines in curves.items()}
    write_page(
        folder / "report.html",
        title=folder.absolute().name,
        names=names,
        scores=scores,
        charts=charts,
        warnings=warnings,
    )


def _chart(lines: dict[str, list[tuple[float, float]]]) -> dict[str, Any]:
    """The lines' points within a box of 300 by 150, and the values at its edges."""
    steps, values = zip(*(point for line in lines.values() for point in line), strict=True)
    last, low, high = max(steps), min(values), max(values)
    points = {
        split: [
            f"{300 * step / (last or 1):.1f},{150 * (high - value) / (high - low or 1):.1f}"
            for step, value in line[:: 1 + len(line) // 1000]
        ]
        for split, line in lines.items()
    }
    return {"lines": points, "last": last, "low": low, "high": high}
