"""Compares the runs under a folder. Those that differ only in fold or seed are one setting.

Settings are ranked by their validation score alone: choosing by the test score would flatter it.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from ..errors import UserError, listing
from ..runs.folder import RunFolder, finished_runs
from ..runs.raw_config import MACHINE_KEYS, REPEATS, within
from ..table_files import write_table
from ..terminal import say
from .charts import Lines, dot_chart
from .folds import tabulate_folds
from .pages import number, write_page

IGNORED = (*REPEATS, *MACHINE_KEYS, "run_dir", "extend", "logger")


def compare(folder: Path) -> None:
    runs, unfinished = finished_runs(folder)
    name, mode = _common_monitor(runs, folder)
    varied = _varied(runs)
    ranked = _ranked(runs, varied, f"validation/{name}", mode)
    scores = list(dict.fromkeys(k for run in runs for k in run.scores if not k.endswith("/rows")))
    rows = [_row(rank, repeats, varied, scores) for rank, repeats in enumerate(ranked, 1)]
    write_table(folder / "comparison.csv", [pa.Table.from_pylist(rows)])

    held_out, notes = tabulate_folds(ranked[0], folder)
    datasets = {frozenset(run.record["data_fingerprint"] for run in repeats) for repeats in ranked}
    if len(datasets) > 1:
        notes.append("The settings were not all scored on the same rows.")
    if unfinished:
        notes.append(f"Not finished: {listing(run.path.name for run in unfinished)}.")
    shown = [key for key in scores if key.endswith(f"/{name}")]
    header = ["rank", *varied, "runs", *shown]
    cells = [[_cell(row, key) for key in header] for row in rows]
    dots: Lines = {key: [] for key in shown}
    for key in shown:
        for rank, repeats in enumerate(ranked, 1):
            dots[key] += [(rank, value) for value in _values(repeats, key)]
    write_page(
        folder / "comparison.html",
        title=folder.absolute().name,
        header=header,
        rows=cells,
        chart=dot_chart(name, dots),
        notes=notes,
        held_out=held_out,
    )
    say(pd.DataFrame(cells, columns=header).to_string(index=False).replace("±", "+/-"))
    say("\n".join([*notes, f"Comparison: {folder / 'comparison.html'}"]))


def _common_monitor(runs: list[RunFolder], folder: Path) -> tuple[str, ...]:
    """Returns the name and the mode of the score that chose every run's best checkpoint."""
    monitors = {}
    for run in runs:
        monitor = tuple(run.record["monitor"].values())
        monitors[monitor] = f"{' '.join(monitor) or 'none'} in {run.path.name}"
    if len(monitors) != 1 or () in monitors:
        raise UserError(
            f"The runs in {folder} must share one validation score to be ranked by, but they have "
            f"{listing(monitors.values())}. Compare runs of one task and checkpoint.monitor."
        )
    return monitor


def _ranked(runs: list[RunFolder], varied: list[str], key: str, mode: str) -> list[list[RunFolder]]:
    """Groups the runs by their setting, and returns the groups with the best first."""
    settings = defaultdict(list)
    for run in runs:
        settings[tuple(str(run.settings.get(name)) for name in varied)].append(run)

    def cost(repeats: list[RunFolder]) -> float:
        mean = _values(repeats, key).mean()
        return np.nan_to_num(mean if mode == "min" else -mean, nan=np.inf)

    return sorted(settings.values(), key=cost)


def _varied(runs: list[RunFolder]) -> list[str]:
    """Returns the config keys that differ among the runs.

    Of keys that always have the same value, as by interpolation, only the shortest is returned.
    """
    key_by_values: dict[tuple[str, ...], str] = {}
    keys = {key for run in runs for key in run.settings}
    for key in sorted(keys, key=lambda key: (len(key), key)):
        values = tuple(str(run.settings.get(key)) for run in runs)
        if len(set(values)) > 1 and not within(key, IGNORED):
            key_by_values.setdefault(values, key)
    return sorted(key_by_values.values())


def _values(runs: list[RunFolder], key: str) -> np.ndarray:
    return np.array([run.scores.get(key, np.nan) for run in runs], float)


def _row(
    rank: int, repeats: list[RunFolder], varied: list[str], scores: list[str]
) -> dict[str, Any]:
    row: dict[str, Any] = {"rank": rank}
    row |= {key: str(repeats[0].settings.get(key)) for key in varied}
    row["runs"] = len(repeats)
    for key in scores:
        values = _values(repeats, key)
        row[key] = values.mean()
        row[f"{key} sd"] = values.std(ddof=1) if len(values) > 1 else None
    return row | {"folder": str(repeats[0].path)}


def _cell(row: dict[str, Any], key: str) -> str:
    if f"{key} sd" not in row:
        return str(row[key])
    deviation = row[f"{key} sd"]
    if deviation is None:
        return number(row[key])
    return f"{number(row[key])} ± {deviation:.2g}"
