"""Applies a file of corrected labels: audit.py's, as a person has filled it in and saved it."""

import re
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, suggestion
from . import cells
from .settings import DataSettings, ReadingSettings
from .sources.base import Part, Request
from .sources.custom import LEFT_OUT
from .sources.locate import READERS
from .sources.standard import add_reason, read_rows
from .targets import LIST_MARK, Target, given_names


def as_written(label: str | None) -> str:
    """A label's cell as the file shows it."""
    return (label or "").removesuffix(LIST_MARK).replace(LIST_MARK, "|")


def _identity(label: str | None) -> str:
    """Whatever a spreadsheet has done to it: 007 comes back as 7, and 1.50 as 1,5."""
    text = as_written(label).removeprefix("'")
    is_number = re.match(cells.PLAIN, plain := text.replace(",", "."))
    return f"{float(plain):.9g}" if is_number else Target("classes").identity(text)


def correct(rows: pa.Table, path: Path, settings: DataSettings) -> pa.Table:
    if "label" not in rows.column_names or path.suffix.lower() not in READERS:
        raise UserError("data.corrections needs a task with labels, and a table from audit.py.")
    request = Request({"id": "row", "label": "label"}, {"new": "corrected", "drop": "drop"})
    blank: Any = dict.fromkeys(field.name for field in fields(ReadingSettings))
    reading = ReadingSettings(**blank)
    part = Part(str(path), partial(READERS[path.suffix.lower()], path, request, reading), None)
    lines = pa.concat_tables(read_rows([part], request, reading)).to_pylist()
    for line in lines:
        if line["reason"] or "new" not in line:
            raise UserError(f"{path}: {line['reason'] or 'the column `corrected` is missing'}.")
    lines = [line for line in lines if line["new"] or _is_marked(line.get("drop"))]
    names = [line["row"].removeprefix("'") for line in lines]
    places: dict[str, list[int]] = {name: [] for name in names}
    for place in np.flatnonzero(pc.is_in(rows["row"], pa.array(names, pa.string()))).tolist():
        places[rows["row"][place].as_py()].append(place)
    labels, dropped = rows["label"].to_numpy().copy(), np.zeros(len(rows), bool)
    known = {part for cell in {*labels} - {None} for part in _parts(cell)}
    known |= set(given_names(settings.label_names or []))
    identities = set(map(_identity, known))
    for name, line in zip(names, lines, strict=True):
        same = [n for n in places[name] if _identity(labels[n]) == _identity(line["label"])]
        if not same:
            raise UserError(
                f"{path} corrects the label {line['label']!r} of row {name}, and the data has no "
                "such row. If rows were added or moved since audit.py ran, run it again."
            )
        new = (line["new"] or "").removeprefix("'")
        for part_ in _parts(new):
            if _identity(part_) not in identities and not re.match(cells.PLAIN, part_):
                raise UserError(
                    f"{path}, row {name}: {part_!r} is no label. {suggestion(part_, known)}"
                )
        if new:
            listed = LIST_MARK in (labels[same[0]] or "")
            labels[same] = new.replace("|", LIST_MARK) + LIST_MARK if listed else new
        dropped[same] = _is_marked(line.get("drop"))
    reasons = add_reason(rows["reason"], dropped, f"{LEFT_OUT}: by data.corrections")
    rows = rows.set_column(rows.column_names.index("label"), "label", pa.array(labels, pa.string()))
    return rows.set_column(rows.column_names.index("reason"), "reason", reasons)


def _parts(cell: str) -> list[str]:
    return [
        part for piece in re.split("[|;,]", as_written(cell)) if (part := piece.strip("[]'\" "))
    ]


def _is_marked(cell: str | None) -> bool:
    return (cell or "no").lower() not in ("no", "n", "false", "0")
