"""Compares the runs under a folder. Those that differ only in fold or seed are one setting.

Settings are ranked by their validation score alone: choosing by the test score would flatter it.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import yaml
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..data.tables import write_table
from ..errors import UserError, listing
from ..files import read_json
from ..runs import keys
from ..runs.launch import MACHINE_KEYS
from .pages import number, write_page

REPEATS = ("seed", "data.split.fold", "data.split.seed")
IGNORED = (*REPEATS, *MACHINE_KEYS, "run_dir", "extend", "logger")
TIMES = {0: "in no fold", 1: "once"}


@dataclass
class Run:
    path: Path
    config: dict[str, Any]
    record: dict[str, Any]
    scores: dict[str, float]


def finished_runs(folder: Path) -> tuple[list[Run], list[Path]]:
    """The finished runs in or under `folder`, and the folders of the others."""
    runs, others = [], []
    for path in sorted(file.parent for file in folder.rglob("run.json")):
        try:
            if (record := read_json(path / "run.json"))["status"] == "finished":
                config = dict(keys.flatten(yaml.safe_load((path / "config.yaml").read_bytes())))
                runs.append(Run(path, config, record, read_json(path / "metrics.json")))
            elif record["status"] != "prepared":
                others.append(path)
        except (OSError, ValueError, KeyError, yaml.YAMLError):
            others.append(path)
    if not runs:
        raise UserError(f"{folder} holds no finished run. Give a run's or a sweep's folder.")
    return runs, others


def compare(folder: Path) -> None:
    runs, unfinished = finished_runs(folder)
    monitors = {tuple(run.record["monitor"].values()) for run in runs}
    if len(monitors) != 1 or () in monitors:
        raise UserError(
            f"The runs in {folder} need one validation score to be ranked by, and have "
            f"{listing(sorted(monitors))}. Compare runs of one task and checkpoint.monitor."
        )
    [(name, mode)] = monitors
    varied, settings = _varied(runs), defaultdict(list)
    for run in runs:
        settings[tuple(str(run.config.get(key)) for key in varied)].append(run)
    names = list(dict.fromkeys(k for run in runs for k in run.scores if not k.endswith("/rows")))
    sign, shown = 1 if mode == "min" else -1, [k for k in names if k.endswith(f"/{name}")]
    ranked = sorted(
        settings.items(),
        key=lambda item: np.nan_to_num(sign * _values(item[1], shown[0]).mean(), nan=np.inf),
    )
    rows = [
        {"rank": rank, **dict(zip(varied, values, strict=True)), "runs": len(own)}
        | {k: v for key in names for k, v in _summary(key, _values(own, key)).items()}
        | {"folder": str(own[0].path)}
        for rank, (values, own) in enumerate(ranked, 1)
    ]
    notes = [f"Not finished: {listing(path.name for path in unfinished)}."] * bool(unfinished)
    data = {frozenset(run.record["data_fingerprint"] for run in own) for _, own in ranked}
    notes += ["The settings were not all scored on the same rows."] * (len(data) > 1)
    held_out = _held_out(ranked[0][1], folder, notes)
    write_table(folder / "comparison.csv", [pa.Table.from_pylist(rows)])
    header = ["rank", *varied, "runs", *shown]
    cells = [[_cell(row, key) for key in header] for row in rows]
    dots = [{key: _values(own, key).tolist() for key in shown} for _, own in ranked]
    finite = [
        value for own in dots for values in own.values() for value in values if np.isfinite(value)
    ]
    page: dict[str, Any] = {"header": header, "rows": zip(cells, dots, strict=True), "notes": notes}
    page |= {"low": min(finite, default=0), "high": max(finite, default=0), "held_out": held_out}
    write_page(folder / "comparison.html", title=folder.absolute().name, **page)
    _print(header, cells, [*notes, f"Comparison: {folder / 'comparison.html'}"])


def _varied(runs: list[Run]) -> list[str]:
    """The keys that differ. Of keys that follow each other, as by interpolation, the shortest."""
    found: dict[tuple[str, ...], str] = {}
    for key in sorted({key for run in runs for key in run.config}, key=lambda key: (len(key), key)):
        values = tuple(str(run.config.get(key)) for run in runs)
        if len(set(values)) > 1 and not keys.within(key, IGNORED):
            found.setdefault(values, key)
    return sorted(found.values())


def _values(runs: list[Run], key: str) -> np.ndarray:
    return np.array([run.scores.get(key, np.nan) for run in runs], float)


def _summary(key: str, values: np.ndarray) -> dict[str, float | None]:
    return {key: values.mean(), f"{key} sd": values.std(ddof=1) if len(values) > 1 else None}


def _cell(row: dict[str, Any], key: str) -> str:
    if f"{key} sd" not in row:
        return str(row[key])
    return number(row[key]) + ("" if row[f"{key} sd"] is None else f" ± {row[f'{key} sd']:.2g}")


def _held_out(runs: list[Run], folder: Path, notes: list[str]) -> list[dict[str, str]]:
    """Writes held_out.csv: for each seed, the folds that held each group (or row) out."""
    folds: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    unit, everything = "row", dict[str, None]()
    for run in runs:
        if not (held := read_json(run.path / "data_report.json")["fold_split"]):
            return []
        text = dict.fromkeys(("row", "split", "group"), pa.string())
        options = {"parse_options": pyarrow.csv.ParseOptions(newlines_in_values=True)}
        options["convert_options"] = pyarrow.csv.ConvertOptions(column_types=text)
        table = pyarrow.csv.read_csv(run.path / "splits.csv", **options).to_pydict()
        unit = "group" if "group" in table else "row"
        names = map(str.lower, table[unit]) if unit == "group" else table[unit]
        for name, split in dict.fromkeys(zip(names, table["split"], strict=True)):
            if split in ("train", "validation", held):
                everything[name] = None
            if split == held:
                folds[f"seed {run.config['seed']}"][name].append(str(run.config["data.split.fold"]))
    for seed, own in folds.items():
        times = Counter(len(own[name]) for name in everything)
        said = [
            f"{count:,} {unit}s are held out {TIMES.get(n, f'{n} times')}"
            for n, count in times.items()
        ]
        notes.append(f"With {seed}, {' and '.join(said)}.")
    rows = [
        {unit: name} | {k: " ".join(own[name]) for k, own in folds.items()} for name in everything
    ]
    write_table(folder / "held_out.csv", [pa.Table.from_pylist(rows)])
    return rows


def _print(header: list[str], cells: list[list[str]], notes: list[str]) -> None:
    def plain(text: str) -> Text:
        return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))

    table, console = Table(box=None), Console(width=200)
    for name in header:
        table.add_column(plain(name), overflow="fold")
    for row in cells:
        table.add_row(*(plain(cell.replace("±", "+/-")) for cell in row))
    console.print(table, *map(plain, notes), sep="\n", soft_wrap=False)
