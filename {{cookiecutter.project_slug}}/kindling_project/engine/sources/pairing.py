"""Joins two recordings by time. Each row of the first gets the nearest row of the second.

A row with no partner within the tolerance is left out, and is listed in the report. Both recordings
are read into memory.
"""

import copy
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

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

#: Matches a timestamp such as 2024-05-01_12-30-05.250 or 20240501T123005 in a file's name.
STAMP = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)[-_T ]?(\d\d)[-_.:]?(\d\d)[-_.:]?(\d\d)"
    r"(?:[-_.]?(\d+))?"
)


def find_pairs(
    settings: DataSettings, request: Request, dataset: object = None
) -> tuple[list[Part], list[str], list[str]]:
    """Returns the joined parts. It stands in for locate.find_parts, and returns the same."""
    first, notes, doubts = find_parts(
        settings, _recording_request(request, settings, second=False), dataset
    )
    path = Path(str(settings.pair.path)).expanduser().absolute()
    finder = Finder(settings, _recording_request(request, settings, second=True))
    second = _timed_files(path, finder.request)
    if not second:
        second = [finder.with_file_folder(part) for part in at_path(finder, str(path))]
    reading = ("columns", "column_names", "decimal", "day_first", "encoding", "sheet", "files_in")
    key = [
        [part.state for part in first + second],
        [getattr(settings, name) for name in ("pair", *reading)],
        request.dialect,
        code_state(find_pairs),
    ]
    folder = finder.cache.entry("paired", key, partial(_pair, first, second, request, settings))
    parts = [
        replace(part, read=partial(_read, folder / f"{number}.arrow"), state=[folder.name, number])
        for number, part in enumerate(first)
    ]
    return parts, [*notes, *finder.notes, *read_json(folder / "notes.json")], doubts


def _time_column(settings: DataSettings, second: bool) -> str:
    if second and settings.pair.time:
        return str(settings.pair.time)
    return str(settings.columns.get("time") or "time")


def _recording_request(request: Request, settings: DataSettings, second: bool) -> Request:
    """Returns the request for one recording, in which only the time column is required."""
    required = {"time": _time_column(settings, second)}
    return replace(request, required=required, optional=request.columns)


def _timed_files(folder: Path, request: Request) -> list[Part]:
    """Reads a folder as a recording with one row per file.

    A file's time is the timestamp in its name, or else the last number in its name, in seconds.
    """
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
            numbers = re.findall(r"\d+(?:\.\d+)?", stem)
            times.append(numbers[-1] if numbers else "")
    table = pa.table({request.columns[role]: files, request.required["time"]: times})
    return [Part(str(folder), partial(iter, [table]), [str(folder), digest(files)], folder=folder)]


def _pair(
    first: list[Part], second: list[Part], request: Request, settings: DataSettings, folder: Path
) -> None:
    """Writes each part of `first`, joined with its partners from `second`, into `folder`."""
    roles = [*request.columns.values(), _time_column(settings, second=True)]
    partners, partner_times = _recording(second, request, settings, second=True)
    known = np.flatnonzero(~np.isnan(partner_times))
    order = known[np.argsort(partner_times[known], kind="stable")]
    ordered = partner_times[order]
    midpoints = (ordered[1:] + ordered[:-1]) / 2
    used = np.zeros(len(partners), bool)
    for number, part in enumerate(first):
        rows, times = _recording([part], request, settings, second=False)
        nearest = np.searchsorted(midpoints, times)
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
            f"{second[0].name}. Check data.pair.tolerance, and that both clocks have the same "
            "unit and time zone."
        )
    unpaired = np.flatnonzero(~used)
    note = f"{len(unpaired):,} of the {len(used):,} rows of {second[0].name} stay unpaired"
    names = partners[partners.column_names[0]].take(unpaired[:3]).to_pylist()
    shown = listing(os.path.basename(str(name)) for name in names)
    write_json(folder / "notes.json", [f"{note}, such as {shown}."] if len(unpaired) else [])


def _recording(
    parts: list[Part], request: Request, settings: DataSettings, second: bool
) -> tuple[pa.Table, np.ndarray]:
    """Returns all rows of a recording, and each row's time in seconds, or NaN if it has none."""
    name = _time_column(settings, second)
    place = parts[0].name
    tables = [with_whole_paths(table, part, request) for part in parts for table in part.read()]
    if not tables:
        raise UserError(f"{place} has no rows.")
    rows = pa.concat_tables(tables, promote_options="permissive")
    keys = list(map(column_key, rows.column_names))
    if column_key(name) not in keys:
        raise _recording_request(request, settings, second).missing_column(place, rows.column_names)
    column = as_text(rows.column(keys.index(column_key(name))))
    dialect = copy.deepcopy(request.dialect)
    spelling = learn_spelling({name: column}, place, settings.decimal, settings.day_first, dialect)
    times = cells.to_times(respell(column, spelling[name]) if spelling else column)
    if np.isnan(times).all():
        raise UserError(f"{place} has no time that is a date or a number of seconds.")
    return rows, times


def _join(rows: pa.Table, partners: pa.Table, roles: list[str]) -> pa.Table:
    """Puts two tables side by side.

    If both have a column, the partners' copy is dropped when the column has a role. Otherwise that
    copy is kept as NAME_2.
    """
    taken = set(map(column_key, rows.column_names))
    dropped = {ROW, REASON} | (taken & set(map(column_key, roles)))
    columns = {name: rows[name] for name in rows.column_names}
    for name in partners.column_names:
        key = column_key(name)
        if key not in dropped:
            columns[f"{name}_2" if key in taken else name] = partners[name]
    reasons = [as_text(table[REASON]) for table in (rows, partners) if REASON in table.column_names]
    return pa.table(columns | {REASON: pc.coalesce(*reasons, pa.nulls(len(rows), pa.string()))})


def _read(path: Path) -> Iterator[pa.Table]:
    batches = pa.ipc.open_file(pa.memory_map(str(path))).read_all().to_batches()
    # pa.table(batch) would truncate column names at the NUL that ROW and REASON start with.
    return (pa.Table.from_batches([batch]) for batch in batches)
