"""Python's dictionaries, and so JSON, as tables."""

import io
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import UserError, listing
from ..settings import ReadingSettings
from .base import CELL_BYTES, REASON, Request, in_batches
from .cells import FILE
from .decoding import open_text, read_lines, read_text
from .names import column_key


def from_records(
    records: Iterable[object], batch_rows: int, native: Collection[str] = ()
) -> Iterator[pa.Table]:
    """Turns dictionaries into tables of text, so that "007" and 7 in one column stay as they are.

    The columns whose keys are in `native` keep their Python types.
    """
    for batch in in_batches(records, batch_rows, _size):
        rows = [row if isinstance(row, Mapping) else {REASON: "not a record"} for row in batch]
        columns = {}
        for name in dict.fromkeys(name for row in rows for name in row):
            convert = _native_column if native and column_key(name) in native else to_column
            columns[str(name)] = convert([row.get(name) for row in rows])
        yield pa.table(columns)


def _native_column(values: list[object]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):  # They have no one type.
        return to_column(values)


def _size(value: Any) -> int:
    """Roughly its bytes in memory."""
    if isinstance(value, str | bytes):
        return CELL_BYTES + len(value)
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return CELL_BYTES


def to_column(values: list[Any]) -> pa.Array:
    if set(map(type, values)) - {str, type(None)} and any(map(_is_file, values)):
        return pa.array(map(_file, values), FILE)
    if any(isinstance(value, list | tuple) for value in values):
        lists = (v if v is None or isinstance(v, list | tuple) else [v] for v in values)
        return pa.array((v and list(map(_text, v)) for v in lists), pa.list_(pa.string()))
    return pa.array(map(_text, values), pa.string())


def _is_file(value: Any) -> bool:
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"}
    return isinstance(value, bytes) or getattr(value, "ndim", 0) > 1 or hasattr(value, "getpixel")


def _file(value: Any) -> dict[str, Any] | None:
    if value is None or isinstance(value, dict):
        return value
    if isinstance(value, str | bytes):
        return {"path" if isinstance(value, str) else "bytes": value}
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(value.convert("RGB") if hasattr(value, "convert") else value))
    return {"bytes": buffer.getvalue()}


def _text(value: Any) -> str | None:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, str):  # JSON can spell half of a surrogate pair, which UTF-8 cannot
        return value if value.isascii() else value.encode(errors="replace").decode()
    return None if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def read_records(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """JSON Lines, an array of records, or an object around one. Numbers keep their spelling."""
    native = request.native_columns
    number = None if native else str
    parse = json.JSONDecoder(
        parse_float=number, parse_int=number, parse_constant=lambda _: None, strict=False
    ).decode

    def parse_line(line: str) -> Any:
        try:
            return parse(line)
        except (ValueError, RecursionError) as error:
            return {REASON: f"invalid JSON: {error}"}

    start = read_text(path, settings.encoding, 1 << 20).lstrip()
    named_lines = path.suffix.lower() in (".jsonl", ".ndjson") and not start.startswith("[")
    first = [parse_line(line) for line in start.splitlines()[:20] if line.startswith("{")]
    with open_text(path, settings.encoding) as text:
        if named_lines or sum(REASON not in record for record in first) > 1:
            records: Any = map(parse_line, filter(str.strip, read_lines(text, path)))
        else:
            try:
                records = parse(text.read())
            except (json.JSONDecodeError, RecursionError) as error:
                raise UserError(f"{path} is not valid JSON or JSON Lines: {error}.") from error
            if isinstance(records, dict):
                records = _unwrap(records, path)
            if not isinstance(records, list):
                raise UserError(f"{path} holds one value. It should hold a list of records.")
        yield from from_records(records, request.batch_rows, native)


def _unwrap(value: dict[str, Any], path: Path) -> list[Any]:
    """The records in an object: under one of its keys, as its columns, or the object itself."""
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    holders = [key for key, item in lists.items() if isinstance(item[0], dict)]
    if len(holders) > 1:
        raise UserError(f"{path} has records under {listing(holders)}. Give each its own file.")
    if holders:
        return lists[holders[0]]
    if lists.keys() == value.keys() and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [value]
