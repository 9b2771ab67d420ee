"""Reads sources with typed columns: Parquet files, and Hugging Face datasets from any place."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import UserError
from ..fingerprints import file_state
from ..settings import DataSettings, ReadingSettings
from .base import Part, Request, split_named
from .cells import with_column
from .names import column_key
from .records import from_records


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
        split = split_named(str(key))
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
        yield _name_classes(table, dataset.features or {}, request)


def read_parquet(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
        schema = file.schema_arrow
        has_features = b"huggingface" in (schema.metadata or {})
        features = datasets.Features.from_arrow_schema(schema) if has_features else {}
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_sizes = [group.total_byte_size / (group.num_rows or 1) for group in groups]
        batch_rows = request.rows_per_batch(len(schema), max(row_sizes, default=0))
        for batch in file.iter_batches(batch_rows):
            yield _name_classes(pa.table(batch), features, request)


def _name_classes(table: pa.Table, features: Mapping[str, object], request: Request) -> pa.Table:
    """Replaces ClassLabel indices by names. The Hub uses -1 for no label, which becomes null."""
    for name, feature in features.items():
        classes = getattr(feature, "feature", feature)
        if not isinstance(classes, datasets.ClassLabel):
            continue
        if column_key(name) in request.native_columns:
            continue
        is_list = classes is not feature
        column = table[name].combine_chunks()
        indices = column.values if is_list else column
        names = pa.array(classes.names).take(pc.if_else(pc.less(indices, 0), None, indices))
        if is_list:
            names = type(column).from_arrays(column.offsets, names)
        table = with_column(table, name, names)
    return table
