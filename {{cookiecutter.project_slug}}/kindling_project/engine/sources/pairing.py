"""Joins two recordings: each row of the first gets the columns of the second's nearest in time.

A row with no partner within the tolerance is left out, and listed. Both are read into memory.
"""

import copy
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, listing
from ..files import read_json, write_json
from ..fingerprints import code_state, digest
from ..settings import DataSettings
from . import cells
from .base import LEFT_OUT, REASON, ROW, Part, Request, add_reason
from .cells import as_text, respell, with_column
from .files import Finder, list_files
from .locate import at_path, find_parts
from .names import column_key
from .spelling import learn_spelling
from .standard import with_whole_paths

#: 2024-05-01_12-30-05.250 or 20240501T123005, anywhere in a file's name.
STAMP = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)[-_T ]?(\d\d)[-_.:]?(\d\d)[-_.:]?(\d\d)"
    r"(?:[-_.]?(\d+))?"
)


def find_pairs(
    settings: DataSettings, request: Request, dataset: Any = None
) -> tuple[list[Part], list[str]]:
    """In place of locate.find_parts."""
    first, notes = find_parts(settings, _timed(request, settings, second=False), dataset)
    path = Path(str(settings.pair.path)).expanduser().absolute()
    finder = Finder(settings, _timed(request, settings, second=True))
    second = _timed_files(path, finder.request) or [
        finder.with_file_folder(part) for part in at_path(finder, str(path))
    ]
    spelling = ("columns", "column_names", "decimal", "day_first", "encoding", "sheet", "files_in")
    key = [
        [part.state for part in first + second],
        [getattr(settings, name) for name in ("pair", *spelling)],
        request.dialect,
        code_state(find_pairs),
    ]
    folder = finder.cache.entry("paired", key, partial(_pair, first, second, request, settings))
    parts = [
        replace(part, read=partial(_read, folder / f"{number}.arrow"), state=[folder.name, number])
        for number, part in enumerate(first)
    ]
    return parts, [*notes, *finder.notes, *read_json(folder / "notes.json")]


def _time_column(settings: DataSettings, second: bool) -> str:
    return str((second and settings.pair.time) or settings.columns.get("time") or "time")


def _timed(request: Request, settings: DataSettings, second: bool) -> Request:
    """What to ask of one recording alone."""
    required = {"time": _time_column(settings, second)}
    return replace(request, required=required, optional=request.columns)


def _timed_files(folder: Path, request: Request) -> list[Part]:
    """A folder of files as a recording. A name holds a date and time, or ends in its seconds."""
    role, suffixes = next(iter(request.file_roles.items()), ("", ()))
    files = list_files(folder) if folder.is_dir() else []
    files = [file for file in files if file.lower().endswith(suffixes)]
    if not files:
        return []
    times = []
    for stem in (Path(file).stem for file in files):
        if stamp := STAMP.search(stem):
            times.append("{}-{}-{}T{}:{}:{}.{}".format(*stamp.groups("0")))
        else:
            times.append(["", *re.findall(r"\d+(?:\.\d+)?", stem)][-1])
    table = pa.table({request.columns[role]: files, request.required["time"]: times})
    return [Part(str(folder), partial(iter, [table]), [str(folder), digest(files)], folder=folder)]


def _pair(
    first: list[Part], second: list[Part], request: Request, settings: DataSettings, folder: Path
) -> None:
    roles = [*request.columns.values(), _time_column(settings, second=True)]
    partners, partner_times = _recording(second, request, settings, second=True)
    known = np.flatnonzero(~np.isnan(partner_times))
    order = known[np.argsort(partner_times[known], kind="stable")]
    ordered, used = partner_times[order], np.zeros(len(partners), bool)
    for number, part in enumerate(first):
        rows, times = _recording([part], request, settings, second=False)
        nearest = np.searchsorted((ordered[1:] + ordered[:-1]) / 2, times)
        close = np.abs(ordered[nearest] - times) <= settings.pair.tolerance + 1e-6
        used[order[nearest[close]]] = True
        joined = _join(rows, partners.take(pa.array(order[nearest], mask=~close)), roles)
        reasons = add_reason(joined[REASON], np.isnan(times), "its time is no date or number")
        reasons = add_reason(reasons, ~close, f"{LEFT_OUT}: no partner within the tolerance")
        joined = with_column(joined, REASON, reasons)
        with pa.ipc.new_file(str(folder / f"{number}.arrow"), joined.schema) as file:
            file.write_table(joined, request.batch_rows)
    if not used.any():
        raise UserError(
            f"No row of {first[0].name} is within {settings.pair.tolerance} s of one in "
            f"{second[0].name}. Check data.pair.tolerance, and the clocks' units and zones."
        )
    alone = np.flatnonzero(~used)
    note = f"{len(alone):,} of the {len(used):,} rows of {second[0].name} stay unpaired"
    names = partners[partners.column_names[0]].take(alone[:3]).to_pylist()
    shown = listing(os.path.basename(str(name)) for name in names)
    write_json(folder / "notes.json", [f"{note}, such as {shown}."] if len(alone) else [])


def _recording(
    parts: list[Part], request: Request, settings: DataSettings, second: bool
) -> tuple[pa.Table, np.ndarray]:
    name, place = _time_column(settings, second), parts[0].name
    tables = [with_whole_paths(table, part, request) for part in parts for table in part.read()]
    if not tables:
        raise UserError(f"{place} has no rows.")
    rows = pa.concat_tables(tables, promote_options="permissive")
    keys = list(map(column_key, rows.column_names))
    if column_key(name) not in keys:
        raise _timed(request, settings, second).missing_column(place, rows.column_names)
    column = as_text(rows.column(keys.index(column_key(name))))
    dialect = copy.deepcopy(request.dialect)
    spelling = learn_spelling({name: column}, place, settings.decimal, settings.day_first, dialect)
    times = cells.to_times(respell(column, spelling[name]) if spelling else column)
    if np.isnan(times).all():
        raise UserError(f"{place} has no time that is a date or a number of seconds.")
    return rows, times


def _join(rows: pa.Table, partners: pa.Table, roles: list[str]) -> pa.Table:
    """A column that both have is the first's if it has a role, and else also kept as NAME_2."""
    taken = set(map(column_key, rows.column_names))
    single = set(map(column_key, roles))
    columns = {name: rows[name] for name in rows.column_names}
    for name in partners.column_names:
        if column_key(name) not in (ROW, REASON, *(taken & single)):
            columns[f"{name}_2" if column_key(name) in taken else name] = partners[name]
    reasons = [as_text(t[REASON]) for t in (rows, partners) if REASON in t.column_names]
    return pa.table(columns | {REASON: pc.coalesce(*reasons, pa.nulls(len(rows), pa.string()))})


def _read(path: Path) -> Iterator[pa.Table]:
    batches = pa.ipc.open_file(pa.memory_map(str(path))).read_all().to_batches()
    return (pa.Table.from_batches([batch]) for batch in batches)  # pa.table cuts a name at NUL
