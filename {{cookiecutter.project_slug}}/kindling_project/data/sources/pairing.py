"""Joins two recordings: each row of the first gets the columns of the second's nearest in time.

A row with no partner within the tolerance is left out, and listed. Both are read into memory.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import UserError, listing
from ...files import read_json, write_json
from .. import cells
from ..cache import Cache, code_state, digest
from ..settings import DataSettings
from .base import REASON, ROW, Part, Request, column_key
from .custom import LEFT_OUT
from .folders import list_files
from .standard import add_reason, as_text, with_whole_paths

#: 2024-05-01_12-30-05.250 or 20240501T123005, anywhere in a file's name.
STAMP = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)[-_T ]?(\d\d)[-_.:]?(\d\d)[-_.:]?(\d\d)"
    r"(?:[-_.]?(\d+))?"
)


def time_column(settings: DataSettings, second: bool) -> str:
    return str((second and settings.pair.time) or settings.columns.get("time") or "time")


def timed(request: Request, settings: DataSettings, second: bool = False) -> Request:
    """What to ask of one recording alone."""
    required = {"time": time_column(settings, second)}
    return replace(request, required=required, optional=request.required | request.optional)


def timed_files(folder: Path, wanted: Request, request: Request) -> list[Part]:
    """A folder of files as a recording. A name holds a date and time, or ends in its seconds."""
    role, suffixes = next(iter(wanted.file_roles.items()), ("", ()))
    files = (
        [f for f in list_files(folder) if f.lower().endswith(suffixes)] if folder.is_dir() else []
    )
    if not files:
        return []
    times = []
    for stem in (Path(file).stem for file in files):
        if stamp := STAMP.search(stem):
            times.append("{}-{}-{}T{}:{}:{}.{}".format(*stamp.groups("0")))
        else:
            times.append(["", *re.findall(r"\d+(?:\.\d+)?", stem)][-1])
    table = pa.table({wanted.required[role]: files, request.required["time"]: times})
    return [Part(str(folder), partial(iter, [table]), [str(folder), digest(files)], folder=folder)]


def pair(
    first: list[Part],
    second: list[Part],
    request: Request,
    settings: DataSettings,
    cache: Cache,
    notes: list[str],
) -> list[Part]:
    roles = [*(request.required | request.optional).values(), time_column(settings, True)]

    def build(folder: Path) -> None:
        partners, partner_times = _recording(second, request, settings, second=True)
        known = np.flatnonzero(~np.isnan(partner_times))
        order = known[np.argsort(partner_times[known], kind="stable")]
        ordered, used, paired = partner_times[order], np.zeros(len(partners), bool), 0
        for number, part in enumerate(first):
            rows, times = _recording([part], request, settings, second=False)
            nearest = np.searchsorted((ordered[1:] + ordered[:-1]) / 2, times)
            close = np.abs(ordered[nearest] - times) <= settings.pair.tolerance + 1e-6
            used[order[nearest[close]]], paired = True, paired + close.sum()
            joined = _join(rows, partners.take(pa.array(order[nearest], mask=~close)), roles)
            reasons = add_reason(joined[REASON], np.isnan(times), "its time is no date or number")
            reasons = add_reason(reasons, ~close, f"{LEFT_OUT}: no partner within the tolerance")
            joined = joined.drop_columns(REASON).append_column(REASON, reasons)
            with pa.ipc.new_file(str(folder / f"{number}.arrow"), joined.schema) as file:
                file.write_table(joined, request.batch_rows)
        if not paired:
            raise UserError(
                f"No row of {first[0].name} is within {settings.pair.tolerance} s of one in "
                f"{second[0].name}. Check data.pair.tolerance, and the clocks' units and zones."
            )
        alone = np.flatnonzero(~used)
        note = f"{len(alone):,} of the {len(used):,} rows of {second[0].name} stay unpaired"
        names = partners[partners.column_names[0]].take(alone[:3]).to_pylist()
        shown = listing(os.path.basename(str(name)) for name in names)
        write_json(folder / "notes.json", [f"{note}, such as {shown}."] if len(alone) else [])

    spelling = (
        settings.decimal,
        settings.day_first,
        settings.encoding,
        settings.sheet,
        settings.files_in,
    )
    key = [[part.state for part in first + second], settings.pair, settings.columns, spelling]
    folder = cache.entry("paired", [key, settings.column_names, code_state(pair)], build)
    notes += read_json(folder / "notes.json")
    return [
        replace(part, read=partial(_read, folder / f"{number}.arrow"), state=[folder.name, number])
        for number, part in enumerate(first)
    ]


def _recording(
    parts: list[Part], request: Request, settings: DataSettings, second: bool
) -> tuple[pa.Table, np.ndarray]:
    name, place = time_column(settings, second), parts[0].name
    tables = [with_whole_paths(table, part, request) for part in parts for table in part.read()]
    if not tables:
        raise UserError(f"{place} has no rows.")
    rows = pa.concat_tables(tables, promote_options="permissive")
    keys = list(map(column_key, rows.column_names))
    if column_key(name) not in keys:
        raise timed(request, settings, second).missing_column(place, rows.column_names)
    column = as_text(rows.column(keys.index(column_key(name))))
    spelling = cells.learn_spelling({name: column}, place, settings.decimal, settings.day_first, {})
    times = cells.to_times(cells.respell(column, spelling[name]) if spelling else column)
    if np.isnan(times).all():
        raise UserError(f"{place} has no time that is a date or a number of seconds.")
    return rows, times


def _join(rows: pa.Table, partners: pa.Table, roles: list[str]) -> pa.Table:
    """A column that both have is the first's if it has a role, and else also kept as NAME_2."""
    taken, single = set(map(column_key, rows.column_names)), set(map(column_key, roles))
    columns = {name: rows[name] for name in rows.column_names}
    for name in partners.column_names:
        if column_key(name) not in (ROW, REASON, *(taken & single)):
            columns[f"{name}_2" if column_key(name) in taken else name] = partners[name]
    reasons = [as_text(t[REASON]) for t in (rows, partners) if REASON in t.column_names]
    return pa.table(columns | {REASON: pc.coalesce(*reasons, pa.nulls(len(rows), pa.string()))})


def _read(path: Path) -> Iterator[pa.Table]:
    batches = pa.ipc.open_file(pa.memory_map(str(path))).read_all().to_batches()
    return (pa.Table.from_batches([batch]) for batch in batches)  # pa.table cuts a name at NUL
