"""Reads sources with typed columns: Parquet files, and Hugging Face datasets from any place."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from datasets.utils.file_utils import xopen

from ..errors import UserError
from ..fingerprints import file_state
from ..settings import DataSettings, ReadingSettings
from .base import Part, Request
from .cells import FILE, with_column
from .names import column_key
from .records import from_records
from .split_names import split_of

#: A guess at the size of a shard that is streamed from the Hub.
HUB_SHARD_BYTES = 1 << 28


def load_from_hub(
    name: str, settings: DataSettings, absent: str
) -> datasets.DatasetDict | datasets.IterableDatasetDict:
    """Loads a Hub data set. If that fails, the error starts with the sentence `absent`."""
    try:
        return datasets.load_dataset(
            name, settings.hub_config, revision=settings.hub_revision, streaming=settings.streaming
        )
    except Exception as error:  # The Hub client's errors have no common base class.
        raise UserError(
            f"{absent} As a Hub data set it did not load either: {str(error)[:400]} "
            "(data.hub_config and data.hub_revision choose among a set's versions.)"
        ) from error


def dataset_parts(
    dataset: Any, name: str, request: Request, settings: DataSettings, notes: list[str]
) -> list[Part]:
    """Returns the parts of a dataset, a generator of records, or a mapping of those by split."""
    splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
    parts = []
    for key, rows in splits.items():
        split = split_of(str(key), settings.splits)
        if not split and len(splits) == 1:
            split = "train"
        if not split:
            notes.append(f"Not read from {name}: its split {key!r}.")
            continue
        state: object = [name, settings.hub_config, settings.hub_revision]
        if isinstance(rows, datasets.Dataset):
            state = [rows._fingerprint, file_state(file["filename"] for file in rows.cache_files)]
        elif not settings.streaming:
            raise UserError(f"{name} has no length, so it needs data.streaming=true.")
        endless = not isinstance(rows, datasets.Dataset | datasets.IterableDataset)
        if endless:
            read = partial(_read_generator, rows, settings.batch_size, request)
        else:
            read = partial(_read_dataset, rows, request)
        parts.append(Part(f"{name} ({key})", read, state, split, Path.cwd(), endless=endless))
        if not endless:
            is_stored = isinstance(rows, datasets.Dataset)
            parts[-1].size = rows.data.nbytes if is_stored else rows.num_shards * HUB_SHARD_BYTES
            parts[-1].cut = partial(_cut_dataset, rows, request)
    return parts


def _read_generator(
    rows: Iterable[object] | Callable[[], Iterable[object]], batch_rows: int, request: Request
) -> Iterator[pa.Table]:
    return from_records(rows() if callable(rows) else rows, batch_rows, request.native_columns)


def _read_dataset(
    dataset: datasets.Dataset | datasets.IterableDataset, request: Request
) -> Iterator[pa.Table]:
    row_bytes = 0
    if isinstance(dataset, datasets.Dataset):
        row_bytes = dataset.data.nbytes / (len(dataset) or 1)
    batch_rows = request.rows_per_batch(len(dataset.features or ()), row_bytes)
    for table in dataset.with_format("arrow").iter(batch_rows):
        yield _with_packed_files(_name_classes(table, dataset.features or {}, request))


def _with_packed_files(table: pa.Table) -> pa.Table:
    """Reads the files that `datasets` streams from an archive, as zip://0.png::train.zip."""
    for name in table.column_names:
        if table[name].type != FILE:
            continue
        if not pc.any(pc.match_substring(pc.struct_field(table[name], "path"), "::")).as_py():
            continue
        files = table[name].to_pylist()
        for file in files:
            if file and not file["bytes"] and "::" in (file["path"] or ""):
                with xopen(file["path"], "rb") as content:
                    file["bytes"] = content.read()
        table = with_column(table, name, pa.array(files, FILE))
    return table


def cut_parquet(
    path: Path, request: Request, settings: ReadingSettings, part: Part, size: int
) -> list[Part]:
    """Cuts a Parquet file between its row groups."""
    try:
        metadata = pq.read_metadata(path)
    except (OSError, pa.ArrowInvalid):
        return [part]  # Reading it reports the error.
    counts = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
    firsts = [0, *itertools.accumulate(counts)]
    row_size = part.size / max(1, metadata.num_rows)
    pieces = []
    for _, run in itertools.groupby(range(len(counts)), lambda n: firsts[n] * row_size // size):
        groups = list(run)
        read = partial(read_parquet, path, request, settings, groups)
        own_size = math.ceil(row_size * sum(counts[number] for number in groups))
        place = f"{path.name}@row{firsts[groups[0]]}"
        pieces.append(replace(part, read=read, size=own_size, place=place))
    return pieces


def _cut_dataset(
    dataset: datasets.Dataset | datasets.IterableDataset, request: Request, part: Part, size: int
) -> list[Part]:
    if isinstance(dataset, datasets.Dataset):
        count = max(1, min(len(dataset), part.size // size))
    else:
        count = dataset.num_shards
    return [
        replace(
            part,
            read=partial(_read_shard, dataset, request, count, number),
            size=max(1, part.size // count),
            place=f"shard{number}",
        )
        for number in range(count)
    ]


def _read_shard(
    dataset: datasets.Dataset | datasets.IterableDataset, request: Request, count: int, number: int
) -> Iterator[pa.Table]:
    return _read_dataset(dataset.shard(count, number, contiguous=True), request)


def read_parquet(
    path: Path, request: Request, settings: ReadingSettings, row_groups: list[int] | None = None
) -> Iterator[pa.Table]:
    with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
        schema = file.schema_arrow
        has_features = b"huggingface" in (schema.metadata or {})
        features = datasets.Features.from_arrow_schema(schema) if has_features else {}
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_sizes = [group.total_byte_size / (group.num_rows or 1) for group in groups]
        batch_rows = request.rows_per_batch(len(schema), max(row_sizes, default=0))
        for batch in file.iter_batches(batch_rows, row_groups):
            yield _name_classes(pa.table(batch), features, request)


def _name_classes(table: pa.Table, features: Mapping[str, object], request: Request) -> pa.Table:
    """Replaces ClassLabel indices by names. The Hub uses -1 for no label, which becomes null."""
    for name, feature in features.items():
        if column_key(name) not in request.native_columns and _has_classes(feature):
            table = with_column(table, name, _named(table[name].combine_chunks(), feature))
    return table


def _has_classes(feature: object) -> bool:
    if isinstance(feature, Mapping):
        return any(map(_has_classes, feature.values()))
    inner = getattr(feature, "feature", None)
    return isinstance(feature, datasets.ClassLabel) or (inner is not None and _has_classes(inner))


def _named(column: pa.Array, feature: Any) -> pa.Array:
    """Names the classes at any depth of lists and records."""
    if not _has_classes(feature):
        return column
    if isinstance(feature, datasets.ClassLabel):
        return pa.array(feature.names).take(pc.if_else(pc.less(column, 0), None, column))
    if isinstance(feature, Mapping):
        names = [field.name for field in column.type]
        fields = [_named(column.field(name), feature[name]) for name in names]
        return pa.StructArray.from_arrays(fields, names, mask=column.is_null())
    if pa.types.is_fixed_size_list(column.type):
        column = column.cast(pa.list_(column.type.value_type))
    return type(column).from_arrays(column.offsets, _named(column.values, feature.feature))
