"""Sources with typed columns: Parquet, and Hugging Face datasets on disk, on the Hub or in code."""

from collections.abc import Iterator, Mapping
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


def load_from_hub(name: str, settings: DataSettings, absent: str) -> Any:
    """`absent` says that no file has this name."""
    try:
        return datasets.load_dataset(
            name, settings.hub_config, revision=settings.hub_revision, streaming=settings.streaming
        )
    except Exception as error:  # the Hub client has no one base class for its failures
        raise UserError(
            f"{absent} As a Hub data set it did not load either: {str(error)[:400]} "
            "(data.hub_config and data.hub_revision choose among a set's versions.)"
        ) from error


def dataset_parts(
    dataset: Any, name: str, request: Request, settings: DataSettings, notes: list[str]
) -> list[Part]:
    """Of a dataset or a generator of records, or of a mapping of those by split."""
    splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
    parts = []
    for key, rows in splits.items():
        if not (split := split_named(str(key)) or ("train" if len(splits) == 1 else None)):
            notes.append(f"Not read from {name}: its split {key!r}.")
            continue
        state: object = [name, settings.hub_config, settings.hub_revision]
        if isinstance(rows, datasets.Dataset):
            state = [rows._fingerprint, file_state(file["filename"] for file in rows.cache_files)]
        elif not settings.streaming:
            raise UserError(f"{name} has no length, so it needs data.streaming=true.")
        if endless := not isinstance(rows, datasets.Dataset | datasets.IterableDataset):
            read = partial(_read_generator, rows, settings.batch_size, request)
        else:
            read = partial(_read_dataset, rows, request)
        parts.append(Part(f"{name} ({key})", read, state, split, Path.cwd(), endless=endless))
    return parts


def _read_generator(rows: Any, batch_rows: int, request: Request) -> Iterator[pa.Table]:
    return from_records(rows() if callable(rows) else rows, batch_rows, request.native_columns)


def _read_dataset(dataset: Any, request: Request) -> Iterator[pa.Table]:
    """A Hugging Face Dataset or IterableDataset."""
    size = dataset.data.nbytes / (len(dataset) or 1) if isinstance(dataset, datasets.Dataset) else 0
    rows = request.rows_of(len(dataset.features or ()), size)
    for table in dataset.with_format("arrow").iter(rows):
        yield _name_classes(table, dataset.features or {}, request)


def read_parquet(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
        schema = file.schema_arrow
        described = b"huggingface" in (schema.metadata or {})
        features = datasets.Features.from_arrow_schema(schema) if described else {}
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        size = max((own.total_byte_size / (own.num_rows or 1) for own in groups), default=0)
        for batch in file.iter_batches(request.rows_of(len(schema), size)):
            yield _name_classes(pa.table(batch), features, request)


def _name_classes(table: pa.Table, features: Mapping[str, object], request: Request) -> pa.Table:
    """Replaces ClassLabel indices by names. -1, the Hub's mark for no label, becomes null."""
    for name, feature in features.items():
        classes = getattr(feature, "feature", feature)
        if (
            isinstance(classes, datasets.ClassLabel)
            and column_key(name) not in request.native_columns
        ):
            column = table[name].combine_chunks()
            indices = column if classes is feature else column.values
            names = pa.array(classes.names).take(pc.if_else(pc.less(indices, 0), None, indices))
            if classes is not feature:
                names = type(column).from_arrays(column.offsets, names)
            table = with_column(table, name, names)
    return table
