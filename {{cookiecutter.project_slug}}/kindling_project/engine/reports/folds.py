"""Writes held_out.csv, which lists for each seed the folds that held out each group or row."""

from collections import Counter, defaultdict
from pathlib import Path

import pandas as pd
import pyarrow as pa

from ..files import read_json
from ..runs.folder import RunFolder
from ..sources.cells import to_names
from ..table_files import write_table

TIMES = {0: "in no fold", 1: "once"}


def tabulate_folds(runs: list[RunFolder], folder: Path) -> tuple[list[dict[str, str]], list[str]]:
    """Writes held_out.csv. Returns its rows, and a summary sentence for each seed.

    If the runs have no folds, nothing is written and both lists are empty.
    """
    # For each seed and each group or row, this lists the folds that held it out.
    folds: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    names: dict[str, None] = {}
    for run in runs:
        held_out_split = read_json(run.path / "data_report.json")["fold_split"]
        if not held_out_split:
            return [], []
        unit, places = _read_splits(run.path / "splits.csv")
        seed, fold = run.settings["seed"], run.settings["data.split.fold"]
        for name, split in places:
            if split in ("train", "validation", held_out_split):
                names[name] = None
            if split == held_out_split:
                folds[f"seed {seed}"][name].append(str(fold))
    notes = []
    for seed, folds_by_name in folds.items():
        tally = Counter(len(folds_by_name[name]) for name in names)
        clauses = []
        for times, count in tally.items():
            how_often = TIMES.get(times, f"{times} times")
            clauses.append(f"{count:,} {unit}s are held out {how_often}")
        notes.append(f"With {seed}, {' and '.join(clauses)}.")
    rows = []
    for name in names:
        cells = {seed: " ".join(folds_by_name[name]) for seed, folds_by_name in folds.items()}
        rows.append({unit: name} | cells)
    write_table(folder / "held_out.csv", [pa.Table.from_pylist(rows)])
    return rows, notes


def _read_splits(path: Path) -> tuple[str, list[tuple[str, str]]]:
    """Returns what was split, "group" or "row", and the distinct pairs of a name and its split."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    unit = "group" if "group" in table else "row"
    names = to_names(pa.array(table[unit])).to_pylist() if unit == "group" else table[unit]
    return unit, list(dict.fromkeys(zip(names, table["split"], strict=True)))
