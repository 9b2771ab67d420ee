"""The first costly stage: every input row as text, cached as a Hugging Face dataset."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, concatenate_datasets

from ..cache import Cache
from ..files import read_json, write_json
from ..fingerprints import code_state, file_state, function_state
from ..settings import DataSettings, ReadingSettings
from ..sources import custom
from ..sources.base import LEFT_OUT, Observed, Part, Request, add_reason, no_reason
from ..sources.cells import common_schema, convert, with_column
from ..sources.decoding import given_names
from ..sources.lanes import Lanes
from ..sources.locate import find_parts
from ..sources.standard import read_rows, with_whole_paths
from .corrections import correct
from .source import Source


class StoredRows(NamedTuple):
    #: Every input row, usable or not, in the form that sources/standard.py describes.
    dataset: Dataset
    #: The cache entry that holds them.
    folder: Path
    source: Source

    @property
    def observed(self) -> Observed:
        return Observed(**read_json(self.folder / "observed.json"))


def store_rows(source: Source, origin: object) -> StoredRows:
    """Reads the source into the cache. `origin` is whatever else the rows depend on."""
    parts, request, settings = source.parts, source.request, source.settings
    names = settings.corrections or []
    if isinstance(names, str):
        names = [names]
    corrections = [Path(name).expanduser() for name in names]

    def build(folder: Path) -> None:
        read = partial(_heads, source.lanes) if settings.streaming else read_rows
        observed = Observed()
        _write(folder / "all.arrow", read(parts, request, settings, observed=observed))
        write_json(folder / "observed.json", asdict(observed))
        write_json(folder / "dialect.json", request.dialect)
        rows = open_entry(folder).data.table
        for file in corrections:
            rows = correct(rows, file, settings, request.dialect)
        reasons = _leave_out(rows, settings)
        if corrections or not reasons.equals(rows["reason"]):
            _write(folder / "rows.tmp", [with_column(rows, "reason", reasons)])
            del rows  # Windows would not let the file be replaced while it is mapped.
            (folder / "rows.tmp").replace(folder / "all.arrow")

    maps = [name for name in (settings.map, *(part.map for part in parts)) if name]
    reads_files = maps and request.file_roles and not settings.streaming
    key = {
        "parts": [
            (p.state, p.split, p.map, request.file_roles and (p.folder, p.suffixes)) for p in parts
        ],
        "request": repr(request),
        "settings": [getattr(settings, field.name) for field in fields(ReadingSettings)],
        "code": code_state(
            store_rows,
            find_parts,
            getattr(request.reshape, "func", request.reshape),
            *request.layouts,
            *map(custom.find_function, maps),
        ),
        "readers": {suffix: function_state(reader) for suffix, reader in request.readers.items()},
        "reshape": isinstance(request.reshape, partial) and request.reshape.keywords,
        "label_names": request.reshape
        and settings.label_names
        and given_names(settings.label_names),
        "origin": origin,
        "files": reads_files and _named_files(parts, request),
        "subset": settings.subset and (settings.subset, settings.split.seed),
        "head": settings.streaming and settings.stream_head,
        "lanes": source.lanes and (source.lanes.count, source.lanes.shares),
        "corrections": file_state(corrections),
    }
    folder = Cache(settings.cache_dir, settings.shared_cache).entry("rows", key, build)
    return StoredRows(open_entry(folder), folder, source)


def open_entry(folder: Path) -> Dataset:
    pieces = [Dataset.from_file(str(file)) for file in sorted(folder.glob("*.arrow"))]
    return pieces[0] if len(pieces) == 1 else concatenate_datasets(pieces)


def _named_files(parts: list[Part], request: Request) -> str:
    """Returns the state of the files that the rows name, since a user's `map` may read them."""

    def paths() -> Iterator[str]:
        tables = (with_whole_paths(table, part, request) for part in parts for table in part.read())
        for table in tables:
            for name in table.column_names:
                if request.is_file_column(name) and table[name].type == pa.string():
                    yield from table[name].drop_null().to_pylist()

    return file_state(paths())


def _write(path: Path, tables: Iterable[pa.Table]) -> None:
    """Writes batches as one table. It is rewritten if their columns turn out to differ in type."""
    pieces: list[Path] = []
    empty_tables = []
    for schema, batches in itertools.groupby(tables, lambda table: table.schema):
        pieces.append(path.with_suffix(f".{len(pieces)}"))
        empty_tables.append(schema.empty_table())
        _write_stream(pieces[-1], schema, batches)
    if len(pieces) == 1:
        pieces[0].replace(path)
        return
    schema = common_schema(empty_tables)
    written = (table for piece in pieces for table in _read_and_remove(piece))
    _write_stream(path, schema, (convert(table, schema) for table in written))


def _write_stream(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with path.open("wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _read_and_remove(path: Path) -> Iterator[pa.Table]:
    with path.open("rb") as file:
        for batch in pa.ipc.open_stream(file):
            yield pa.Table.from_batches([batch])
    path.unlink()


def _heads(
    lanes: Lanes | None,
    parts: list[Part],
    request: Request,
    settings: DataSettings,
    observed: Observed,
) -> Iterator[pa.Table]:
    """Yields `stream_head` rows of each split, or all of a finite evaluation split."""
    for split, group in itertools.groupby(parts, lambda part: part.split):
        if lanes and split == "train":
            yield from lanes.sample(request, settings, observed)
            continue
        split_parts = list(group)
        only_head = split == "train" or split_parts[0].endless
        remaining = settings.stream_head if only_head else sys.maxsize
        for table in read_rows(split_parts, request, settings, remaining < sys.maxsize, observed):
            yield table.slice(0, remaining)
            remaining -= len(table)
            if remaining <= 0:
                break


def _leave_out(rows: pa.Table, settings: DataSettings) -> pa.ChunkedArray:
    """Returns the reasons, with new ones for unlabelled test data and rows outside the subset."""
    reasons = rows["reason"]
    test = pc.equal(rows["split"], "test")
    if "label" in rows.column_names and not pc.all(test).as_py():
        labelled = pc.any(pc.and_(test, rows["label"].is_valid())).as_py()
        if not labelled:
            reasons = add_reason(reasons, test, f"{LEFT_OUT}: the test data has no labels")
    if settings.subset:
        usable = np.flatnonzero(no_reason(reasons))
        outside = np.zeros(len(rows), bool)
        shuffled = np.random.default_rng(settings.split.seed).permutation(usable)
        outside[shuffled[settings.subset :]] = True
        reasons = add_reason(reasons, outside, f"{LEFT_OUT}: outside data.subset")
    return reasons
