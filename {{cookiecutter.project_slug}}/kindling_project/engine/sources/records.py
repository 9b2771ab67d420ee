"""Turns Python dictionaries and JSON files into Arrow tables."""

import codecs
import io
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import UserError, listing
from ..settings import ReadingSettings
from .base import CELL_BYTES, MAX_CELL_CHARACTERS, REASON, Part, Request, in_batches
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
    except (pa.ArrowException, OverflowError, UnicodeError):  # The values differ in type.
        return to_column(values)


def _size(value: object) -> int:
    """Estimates how many bytes the value takes in memory."""
    if isinstance(value, str | bytes):
        return CELL_BYTES + len(value)
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        # Most items are texts. A call for each would take three times as long.
        return sum([CELL_BYTES + len(own) if type(own) is str else _size(own) for own in items])
    return CELL_BYTES


def to_column(values: Sequence[object]) -> pa.Array:
    """Returns a column of files or of lists if any value is one, and otherwise a column of text."""
    if set(map(type, values)) <= {str, type(None)}:
        with suppress(UnicodeError):  # `_text` mends such a text.
            return pa.array(values, pa.string())
    if any(map(_is_file, values)):
        return pa.array(map(_file, values), FILE)
    if any(isinstance(value, list | tuple) for value in values):
        return pa.array(map(_text_list, values), pa.list_(pa.string()))
    return pa.array(map(_text, values), pa.string())


def _is_file(value: object) -> bool:
    """Recognizes a {bytes, path} dictionary, raw bytes, an array of pixels and a PIL image."""
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"}
    return isinstance(value, bytes) or getattr(value, "ndim", 0) > 1 or hasattr(value, "getpixel")


def _file(value: object) -> Mapping[str, object] | None:
    """Returns the value as a FILE cell. An image or an array is stored in NumPy's format."""
    if value is None or isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"path": value}
    if isinstance(value, bytes):
        return {"bytes": value}
    pixels = value.convert("RGB") if hasattr(value, "convert") else value
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(pixels))
    return {"bytes": buffer.getvalue()}


def _text_list(value: object) -> list[str | None] | None:
    if value is None:
        return None
    if isinstance(value, list | tuple):
        return list(map(_text, value))
    return [_text(value)]


def _text(value: object) -> str | None:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, str):
        # JSON can hold half of a surrogate pair, which UTF-8 cannot encode.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    return str(value)


def _parser(request: Request) -> Callable[[str], object]:
    """Numbers stay the text that they are in the file, unless a column is native or verbatim."""
    number = None if request.native_columns or request.verbatim_roles else str
    return json.JSONDecoder(
        parse_float=number, parse_int=number, parse_constant=lambda _: None, strict=False
    ).decode


def _parse_line(parse: Callable[[str], object], line: str) -> object:
    """A line that was pasted from a JSON array may still end in its comma."""
    try:
        return parse(line.rstrip().removesuffix(","))
    except (ValueError, RecursionError) as error:
        return {REASON: f"invalid JSON: {error}"}


def cut_json_lines(path: Path, request: Request, part: Part, size: int) -> list[Part]:
    """Cuts a JSON Lines file into ranges of bytes. Any other JSON file stays whole."""
    with path.open("rb") as file:
        if not file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
            return [part]
    ends = np.linspace(0, part.size, 1 + max(1, round(part.size / size))).astype(int).tolist()
    return [
        replace(
            part,
            read=partial(_read_range, path, request, start, end),
            size=end - start,
            place=f"{path.name}@byte{start}",
        )
        for start, end in itertools.pairwise(ends)
    ]


def _read_range(path: Path, request: Request, start: int, end: int) -> Iterator[pa.Table]:
    """Reads the lines that begin within a range of a UTF-8 file's bytes."""
    longest = 4 * MAX_CELL_CHARACTERS
    with path.open("rb") as file:
        if start:
            file.seek(start - 1)
            file.readline(longest)
        content = file.read(max(0, end - file.tell()))
        if content and not content.endswith(b"\n"):
            content += file.readline(longest)
    try:
        text = io.StringIO(content.decode("utf-8-sig"), newline="")
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    lines = filter(str.strip, read_lines(text, path))
    records = map(partial(_parse_line, _parser(request)), lines)
    yield from from_records(map(_as_record, records), request.batch_rows, request.native_columns)


def read_records(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """Reads JSON Lines, a JSON array of records, or a JSON object that wraps such an array."""
    native = request.native_columns
    parse = _parser(request)
    parse_line = partial(_parse_line, parse)
    head = read_text(path, settings.encoding, 1 << 20).lstrip()
    has_lines_suffix = path.suffix.lower() in (".jsonl", ".ndjson")
    lines = [line.rstrip() for line in head.splitlines()[:20]]
    first = [parse_line(line) for line in lines if line.startswith("{") and line.endswith("}")]
    valid_lines = sum(isinstance(record, dict) and REASON not in record for record in first)
    is_json_lines = (has_lines_suffix and not head.startswith("[")) or valid_lines > 1
    records: Iterable[object]
    with open_text(path, settings.encoding) as text:
        if is_json_lines:
            records = map(parse_line, filter(str.strip, read_lines(text, path)))
        else:
            try:
                content: Any = parse(text.read())
            except (json.JSONDecodeError, RecursionError) as error:
                raise UserError(f"{path} is not valid JSON or JSON Lines: {error}.") from error
            records = _unwrap(content, path, request) if isinstance(content, dict) else content
            if not isinstance(records, list):
                raise UserError(f"{path} holds one value. It should hold a list of records.")
        yield from from_records(map(_as_record, records), request.batch_rows, native)


def _as_record(value: object) -> object:
    """spaCy's training data has a pair for each row, of its text and a record of annotations."""
    if isinstance(value, list) and list(map(type, value)) == [str, dict]:
        return {"text": value[0], **value[1]}
    return value


def _unwrap(content: dict[str, object], path: Path, request: Request) -> list[object]:
    """Returns the records in a JSON object.

    They are a list under one of its keys, or the object has one of the forms that pandas writes.
    Otherwise the object itself is the only record.
    """
    names, data = content.get("columns"), content.get("data")
    if isinstance(names, list) and isinstance(data, list):
        rows = [row for row in data if isinstance(row, list) and len(row) == len(names)]
        if len(rows) == len(data):
            return [dict(zip(names, row, strict=True)) for row in rows]
    records = {key: item for key, item in content.items() if isinstance(item, dict)}
    if records and records.keys() == content.keys():
        first = next(iter(records.values()))
        # pandas puts the columns outside by default, and the rows if it is asked to.
        if all(map(str.isdecimal, records)) or (request.required and request.is_header(first)):
            return list(records.values())
        if all(item.keys() == first.keys() for item in records.values()):
            return [{name: column[row] for name, column in records.items()} for row in first]
    lists = {key: item for key, item in content.items() if isinstance(item, list) and item}
    record_keys = [key for key, item in lists.items() if isinstance(item[0], dict)]
    if len(record_keys) > 1:
        raise UserError(f"{path} has records under {listing(record_keys)}. Give each its own file.")
    if record_keys:
        return lists[record_keys[0]]
    if lists.keys() == content.keys() and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [content]
