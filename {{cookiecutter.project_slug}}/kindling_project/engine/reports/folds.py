"""held_out.csv: for each seed, the folds that held each group out, or each row."""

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
    """Writes the file. Returns its rows, and a sentence for each seed. Without folds, neither."""
    folds: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    names: dict[str, None] = {}
    for run in runs:
        if not (held := read_json(run.path / "data_report.json")["fold_split"]):
            return [], []
        unit, places = _read_splits(run.path / "splits.csv")
        seed, fold = run.settings["seed"], run.settings["data.split.fold"]
        for name, split in places:
            if split in ("train", "validation", held):
                names[name] = None
            if split == held:
                folds[f"seed {seed}"][name].append(str(fold))
    notes = []
    for seed, own in folds.items():
        tally = Counter(len(own[name]) for name in names).items()
        said = [
            f"{count:,} {unit}s are held out {TIMES.get(n, f'{n} times')}" for n, count in tally
        ]
        notes.append(f"With {seed}, {' and '.join(said)}.")
    rows = [{unit: name} | {k: " ".join(own[name]) for k, own in folds.items()} for name in names]
    write_table(folder / "held_out.csv", [pa.Table.from_pylist(rows)])
    return rows, notes


def _read_splits(path: Path) -> tuple[str, list[tuple[str, str]]]:
    """Whether groups or rows were split, and the distinct pairs of a name and its split."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    unit = "group" if "group" in table else "row"
    names = to_names(pa.array(table[unit])).to_pylist() if unit == "group" else table[unit]
    return unit, list(dict.fromkeys(zip(names, table["split"], strict=True)))
