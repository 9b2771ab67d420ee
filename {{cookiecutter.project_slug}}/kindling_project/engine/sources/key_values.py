"""Reads LMDB databases. Nothing in them is unpickled.

A database has one of these forms:
  - Keys such as image-000001 and label-000001, which give a column's name and a row's number.
  - A record under each key, in JSON or MessagePack.
  - A file or a text under each key.
"""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..errors import UserError
from ..settings import ReadingSettings
from .base import REASON, ROW, Request
from .records import from_records

SUFFIXES = (".mdb", ".lmdb")
#: The keys under which programs store the number of rows, or a list of the keys.
BOOKKEEPING = re.compile(rb"__\w+__|num[-_]samples|length")
CELL_KEY = re.compile(rb"([A-Za-z][\w ]*?)[-_/:](\d+)")
PICKLE = re.compile(rb"\x80[\x02-\x05].*\.", re.DOTALL)
#: LMDB lets a process open each database only once, so each stays open.
_opened: dict[tuple[int, int, int], Any] = {}


def read_lmdb(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    try:
        import lmdb
        import msgpack  # noqa: F401
    except ImportError as error:
        raise UserError("LMDB needs a library: pip install -e '.[lmdb]'") from error
    try:
        status = path.stat()
        identity = status.st_dev, status.st_ino, status.st_size
        if identity not in _opened:
            _opened[identity] = lmdb.open(str(path), subdir=False, readonly=True, lock=False)
        with _opened[identity].begin() as database:
            names = _column_names(database)
            rows = _by_cells(database, names, request) if names else _by_keys(database, request)
            yield from from_records(rows, request.batch_rows, request.native_columns)
    except lmdb.Error as error:
        raise UserError(f"Cannot read {path} as an LMDB database: {error}") from error


def _keys(database: Any, start: bytes = b"") -> Iterator[bytes]:
    cursor = database.cursor()
    keys = cursor.iternext(values=False) if cursor.set_range(start) else ()
    return (key for key in keys if not BOOKKEEPING.fullmatch(key))


def _column_names(database: Any) -> list[bytes]:
    """Returns the start of each column's keys, as in b"image-", or none if rows have one key."""
    starts: list[bytes] = []
    numbers = set()
    # Keys are sorted, so the search can jump from each column's first key to the next column.
    while key := next(_keys(database, starts[-1] + b":" if starts else b""), None):
        match = CELL_KEY.fullmatch(key)
        if not match or len(starts) == 1000:
            return []
        starts.append(key[: match.start(2)])
        numbers.add(match[2])
    is_record = bool(starts) and _record(database.get(next(_keys(database)))) is not None
    return starts if len(starts) > 1 and len(numbers) < len(starts) and not is_record else []


def _by_cells(database: Any, starts: list[bytes], request: Request) -> Iterator[dict[str, object]]:
    numbers: set[bytes] = set()
    for start in starts:
        keys = itertools.takewhile(lambda key: key.startswith(start), _keys(database, start))  # noqa: B023
        numbers.update(key[len(start) :] for key in keys)
    for number in sorted(numbers, key=lambda digits: (len(digits), digits)):
        row: dict[str, object] = {ROW: number.decode(errors="replace")}
        for start in starts:
            row |= _cell(start[:-1].decode(), database.get(start + number), request)
        yield row


def _by_keys(database: Any, request: Request) -> Iterator[dict[str, object]]:
    role = next(iter(request.file_roles), "text")
    for key in _keys(database):
        value = database.get(key)
        row = _record(value) or _cell(request.columns.get(role, role), value, request)
        name = key.decode(errors="replace")
        yield {ROW: name if name.isprintable() else key.hex()} | row


def _record(value: bytes) -> dict[str, object] | None:
    import msgpack

    with suppress(ValueError, TypeError, RecursionError):
        record = json.loads(value) if value.startswith(b"{") else msgpack.unpackb(value)
        if isinstance(record, dict):
            return {k.decode() if isinstance(k, bytes) else k: v for k, v in record.items()}
    return None


def _cell(name: str, value: bytes | None, request: Request) -> dict[str, object]:
    if value is not None and PICKLE.fullmatch(value):
        raise UserError(
            "The LMDB database holds pickles, and opening one could run any code. Store its rows "
            "as JSON or MessagePack, or read it with a Dataset of your own in data.dataset."
        )
    if value is None or request.is_file_column(name):
        return {name: value}
    try:
        return {name: value.decode()}
    except UnicodeDecodeError:
        is_used = name in request.columns.values()
        return {REASON: f"{name} is neither text nor a record"} if is_used else {}
