"""Formats that carry their own structure: JSON, Parquet, arrays and Hugging Face datasets."""

import importlib
import io
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...errors import UserError, listing
from ..settings import ReadingSettings
from .base import REASON, SPLIT_NAMES, Request, column_key
from .decoding import open_text, read_lines

#: A cell that holds a file, by content or by name. Hugging Face datasets use the same form.
FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def from_records(records: Iterable[Any], batch_rows: int) -> Iterator[pa.Table]:
    """Dictionaries as tables, with no type guessed: "007" and 7 in one column stay as they are."""
    records = iter(records)
    while batch := list(itertools.islice(records, batch_rows)):
        rows = [row if isinstance(row, Mapping) else {REASON: "not a record"} for row in batch]
        names = dict.fromkeys(name for row in rows for name in row)
        yield pa.table({str(name): _column([row.get(name) for row in rows]) for name in names})


def _column(values: list[Any]) -> pa.Array:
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


def read_json(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """JSON Lines, an array of records, or an object around one. Numbers keep their spelling."""
    parse = json.JSONDecoder(
        parse_float=str, parse_int=str, parse_constant=lambda _: None, strict=False
    ).decode

    def parse_line(line: str) -> Any:
        try:
            return parse(line)
        except (ValueError, RecursionError) as error:
            return {REASON: f"invalid JSON: {error}"}

    with open_text(path, settings.encoding) as text:
        start = text.read(1 << 20).lstrip("\ufeff \r\n\t")
    with open_text(path, settings.encoding) as text:
        first = [parse_line(line) for line in start.splitlines()[:20] if line.startswith("{")]
        if (path.suffix.lower() in (".jsonl", ".ndjson") and not start.startswith("[")) or sum(
            REASON not in r for r in first
        ) > 1:
            records: Any = map(parse_line, filter(str.strip, read_lines(text, path)))
        else:
            try:
                records = parse(text.read().removeprefix("\ufeff"))
            except (json.JSONDecodeError, RecursionError) as error:
                raise UserError(f"{path} is not valid JSON or JSON Lines: {error}.") from error
            if isinstance(records, dict):
                records = _unwrap(records, path)
            if not isinstance(records, list):
                raise UserError(f"{path} holds one value. It should hold a list of records.")
        yield from from_records(records, request.batch_rows)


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


def read_parquet(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        schema = file.schema_arrow
        described = b"huggingface" in (schema.metadata or {})
        features = datasets.Features.from_arrow_schema(schema) if described else {}
        for batch in file.iter_batches(request.batch_rows):
            yield _name_classes(pa.table(batch), features)


def read_dataset(dataset: Any, request: Request) -> Iterator[pa.Table]:
    """A Hugging Face Dataset or IterableDataset."""
    for table in dataset.with_format("arrow").iter(request.batch_rows):
        yield _name_classes(table, dataset.features or {})


def _name_classes(table: pa.Table, features: Mapping[str, Any]) -> pa.Table:
    """Replaces ClassLabel indices by names. -1, the Hub's mark for no label, becomes null."""
    for name, feature in features.items():
        classes = getattr(feature, "feature", feature)
        if isinstance(classes, datasets.ClassLabel):
            column = table[name].combine_chunks()
            indices = column if classes is feature else column.values
            names = pa.array(classes.names).take(pc.if_else(pc.less(indices, 0), None, indices))
            if classes is not feature:
                names = type(column).from_arrays(column.offsets, names)
            table = table.set_column(table.column_names.index(name), name, names)
    return table


def read_arrays(paths: list[Path], request: Request) -> Iterator[pa.Table]:
    """Arrays of equal length as columns, each named after its .npy file or its HDF5 dataset.

    A matrix gives the columns name_0, name_1 and so on. More dimensions make each row an image.
    """
    arrays: dict[str, Any] = {}
    for path in paths:
        try:
            if path.suffix.lower() == ".npy":
                words = [
                    word for word in column_key(path.stem).split("_") if word not in SPLIT_NAMES
                ]
                arrays["_".join(words) or "x"] = np.load(path, mmap_mode="r", allow_pickle=False)
            else:
                file = importlib.import_module("h5py").File(path)
                arrays |= {name: item for name, item in file.items() if getattr(item, "ndim", 0)}
        except (ValueError, OSError) as error:
            raise UserError(f"{path} is not a plain array file: {error}") from error
    lengths = {name: array.shape[:1] for name, array in arrays.items()}
    if len(set(lengths.values()) - {()}) != 1:
        raise UserError(f"The arrays {listing(paths)} need equal lengths, and have {lengths}.")
    roles = set(map(column_key, (request.required | request.optional).values()))
    for start in range(0, max(lengths.values())[0], request.batch_rows):
        columns = {}
        for name, array in arrays.items():
            block = np.asarray(array[start : start + request.batch_rows])
            name = column_key(name)
            if block.ndim > 2:
                columns[name] = _column(list(block))
            elif block.ndim == 2 and not (name in roles and block.shape[1] == 1):
                columns |= {f"{name}_{n}": pa.array(cells) for n, cells in enumerate(block.T)}
            else:
                columns[name] = pa.array(block.reshape(-1))
        yield pa.table(columns)
