"""Applies corrected labels, from a file that audit.py wrote and a person has filled in."""

import re
from collections import defaultdict
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict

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


class _Line(TypedDict):
    """One line of the corrections file."""

    #: The id of the row that it corrects.
    row: str
    label: str | None
    #: The cell of the column `corrected`.
    new: str | None
    drop: NotRequired[str | None]
    text: NotRequired[str | None]


def as_written(label: str | None) -> str:
    """Returns a label's cell as the file shows it."""
    return (label or "").removesuffix(LIST_MARK).replace(LIST_MARK, "|")


def _identity(label: str | None) -> str:
    """Returns a form of the label that is the same after a spreadsheet has saved it.

    For example, 007 comes back as 7, and 1.50 as 1,5.
    """
    text = as_written(label).removeprefix("'")
    plain = text.replace(",", ".")
    if re.match(cells.PLAIN, plain):
        return f"{float(plain):.9g}"
    return Target("classes").identity(text)


def correct(rows: pa.Table, path: Path, settings: DataSettings, dialect: Dialect) -> pa.Table:
    """Returns the rows with the file's labels, and with a reason for those that it drops."""
    if "label" not in rows.column_names or path.suffix.lower() not in READERS:
        raise UserError("data.corrections needs a task with labels, and a table from audit.py.")
    target, _ = infer_target(rows["label"].filter(rows["reason"].is_null()), settings, dialect)
    lines = _filled_lines(path)
    places = defaultdict(list)
    named = pc.is_in(rows["row"], pa.array([line["row"] for line in lines], pa.string()))
    for place in np.flatnonzero(named).tolist():
        places[rows["row"][place].as_py()].append(place)
    labels = rows["label"].to_numpy().copy()
    dropped = np.zeros(len(rows), bool)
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


def _filled_lines(path: Path) -> list[_Line]:
    """Returns the lines of the file that correct a label or drop a row."""
    optional = {"new": "corrected", "drop": "drop", "text": "text"}
    request = Request({"id": "row", "label": "label"}, optional)
    blank: Any = dict.fromkeys(field.name for field in fields(ReadingSettings))
    reading = ReadingSettings(**blank | {"splits": {}})
    part = Part(str(path), partial(READERS[path.suffix.lower()], path, request, reading), None)
    lines = pa.concat_tables(read_rows([part], request, reading)).to_pylist()
    for line in lines:
        if line["reason"] or "new" not in line:
            raise UserError(f"{path}: {line['reason'] or 'the column `corrected` is missing'}.")
        line["row"] = line["row"].removeprefix("'")
    return [line for line in lines if line["new"] or _is_marked(line.get("drop"))]


def _is_same(line: _Line, row: dict[str, str | None]) -> bool:
    """Compares the labels and the texts' first letters, which a spreadsheet leaves as they are."""
    if _identity(line["label"]) != _identity(row["label"]):
        return False
    return _letters(row.get("text")).startswith(_letters(line.get("text"))[:50])


def _letters(text: str | None) -> str:
    return re.sub("[^A-Za-z]", "", (text or "")[:2000])


def _spelt(typed: str, old: str, target: Target, where: str) -> str:
    """Respells a label that a person typed in the form that the data's own labels have."""
    if target.kind == "regression":
        plain = typed.replace(",", ".")
        if not re.match(cells.PLAIN, plain):
            raise UserError(f"{where}: {typed!r} is no number.")
        return plain.replace(".", ",") if re.search(r",\d{1,2}$", old) else typed
    spellings = {name: str(n) if target.numbered else name for n, name in enumerate(target.names)}
    spellings = {spelling: spelling for spelling in spellings.values()} | spellings
    known = {_identity(name): spelling for name, spelling in spellings.items()}
    if target.kind != "classes":
        typed = typed.replace("|", target.separator or LIST_MARK)
    labels = []
    for name in target.parts(typed):
        label = spellings.get(name) or known.get(_identity(name))
        if not label:
            raise UserError(f"{where}: {name!r} is no label. {suggestion(name, target.names)}")
        labels.append(label)
    if target.kind == "multi_label" and not target.separator:
        return LIST_MARK.join(labels) + LIST_MARK
    joined = (target.separator or "").join(labels)
    return f"[{joined}]" if target.separator and old.startswith("[") else joined


def _is_marked(cell: str | None) -> bool:
    return (cell or "no").lower() not in ("no", "n", "false", "0")
