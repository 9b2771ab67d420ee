"""Applies a file of corrected labels: audit.py's, as a person has filled it in and saved it."""

import re
from collections import defaultdict
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, suggestion
from ..preprocessing.targets import Target
from ..settings import DataSettings, ReadingSettings
from ..sources import cells
from ..sources.base import LEFT_OUT, Part, Request, add_reason
from ..sources.cells import LIST_MARK, with_column
from ..sources.files import READERS
from ..sources.spelling import Dialect
from ..sources.standard import read_rows
from .labels import infer_target


def as_written(label: str | None) -> str:
    """A label's cell as the file shows it."""
    return (label or "").removesuffix(LIST_MARK).replace(LIST_MARK, "|")


def _identity(label: str | None) -> str:
    """Whatever a spreadsheet has done to it: 007 comes back as 7, and 1.50 as 1,5."""
    text = as_written(label).removeprefix("'")
    is_number = re.match(cells.PLAIN, plain := text.replace(",", "."))
    return f"{float(plain):.9g}" if is_number else Target("classes").identity(text)


def correct(rows: pa.Table, path: Path, settings: DataSettings, dialect: Dialect) -> pa.Table:
    if "label" not in rows.column_names or path.suffix.lower() not in READERS:
        raise UserError("data.corrections needs a task with labels, and a table from audit.py.")
    target, _ = infer_target(rows["label"].filter(rows["reason"].is_null()), settings, dialect)
    lines, places = _filled_lines(path), defaultdict(list)
    named = pc.is_in(rows["row"], pa.array([line["row"] for line in lines], pa.string()))
    for place in np.flatnonzero(named).tolist():
        places[rows["row"][place].as_py()].append(place)
    labels, dropped = rows["label"].to_numpy().copy(), np.zeros(len(rows), bool)
    for line in lines:
        where = f"{path}, row {line['row']}"
        same = [n for n in places[line["row"]] if _is_same(line, rows.slice(n, 1).to_pylist()[0])]
        if len(same) != 1:
            raise UserError(
                f"{where}: the data has {len(same) or 'no'} such rows. If it has changed, run "
                "audit.py again. If ids repeat, name a column of unique ones in data.columns.id."
            )
        [place] = same
        if line["new"]:
            labels[place] = _spelt(line["new"].removeprefix("'"), labels[place], target, where)
        dropped[place] = _is_marked(line.get("drop"))
    reasons = add_reason(rows["reason"], dropped, f"{LEFT_OUT}: by data.corrections")
    rows = with_column(rows, "label", pa.array(labels, pa.string()))
    return with_column(rows, "reason", reasons)


def _filled_lines(path: Path) -> list[dict[str, Any]]:
    optional = {"new": "corrected", "drop": "drop", "text": "text"}
    request = Request({"id": "row", "label": "label"}, optional)
    blank: Any = dict.fromkeys(field.name for field in fields(ReadingSettings))
    reading = ReadingSettings(**blank)
    part = Part(str(path), partial(READERS[path.suffix.lower()], path, request, reading), None)
    lines = pa.concat_tables(read_rows([part], request, reading)).to_pylist()
    for line in lines:
        if line["reason"] or "new" not in line:
            raise UserError(f"{path}: {line['reason'] or 'the column `corrected` is missing'}.")
        line["row"] = line["row"].removeprefix("'")
    return [line for line in lines if line["new"] or _is_marked(line.get("drop"))]


def _is_same(line: dict[str, Any], row: dict[str, Any]) -> bool:
    """By the label and a text's first letters, which a spreadsheet leaves as they are."""
    ours, theirs = (re.sub("[^A-Za-z]", "", (own.get("text") or "")[:2000]) for own in (line, row))
    return _identity(line["label"]) == _identity(row["label"]) and theirs.startswith(ours[:50])


def _spelt(typed: str, old: str, target: Target, where: str) -> str:
    """A label that a person typed, in the form that the data's own have."""
    if target.kind == "regression":
        if not re.match(cells.PLAIN, plain := typed.replace(",", ".")):
            raise UserError(f"{where}: {typed!r} is no number.")
        return plain.replace(".", ",") if re.search(r",\d{1,2}$", old) else typed
    spellings = {name: str(n) if target.numbered else name for n, name in enumerate(target.names)}
    spellings = {own: own for own in spellings.values()} | spellings
    known = {_identity(name): own for name, own in spellings.items()}
    typed = typed.replace("|", target.separator or LIST_MARK) if target.kind != "classes" else typed
    found = []
    for name in target.parts(typed):
        found.append(spellings.get(name) or known.get(_identity(name)) or "")
        if not found[-1]:
            raise UserError(f"{where}: {name!r} is no label. {suggestion(name, target.names)}")
    if target.kind == "multi_label" and not target.separator:
        return LIST_MARK.join(found) + LIST_MARK
    joined = (target.separator or "").join(found)
    return f"[{joined}]" if target.separator and old.startswith("[") else joined


def _is_marked(cell: str | None) -> bool:
    return (cell or "no").lower() not in ("no", "n", "false", "0")
