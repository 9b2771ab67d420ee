"""The second costly stage: the rows as a Preprocessor encodes them, cached as a dataset."""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from .. import ranks
from ..cache import MANIFEST, Cache
from ..files import read_json, write_json
from ..fingerprints import code_state, digest, file_state, section_state
from ..preprocessing.encoding import Encoder, file_identity
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Stats
from ..pretrained import description_files
from ..settings import DataSettings
from ..sources.base import BOOKKEEPING, no_reason
from ..sources.spelling import Dialect, decimal_marks
from .faults import check_dropped
from .labels import infer_target
from .stored_rows import StoredRows, open_entry

LABEL_SETTINGS = ("target", "label_separator", "label_names", "merge_labels")


class StoredExamples(NamedTuple):
    #: The rows that could be read, encoded.
    dataset: Dataset
    #: The cache entry that holds them, and the schema as schema.json.
    folder: Path
    rows: StoredRows


def store_examples(rows: StoredRows, stats: Stats | None) -> StoredExamples:
    """Encodes the rows into the cache. A trained model's `stats` stand in for the schema."""
    preprocessor, settings = rows.source.preprocessor, rows.source.settings
    table = rows.dataset.data.table

    def build(folder: Path) -> None:
        check_dropped(table, table["reason"], settings)
        dialect = read_json(rows.folder / "dialect.json")
        if stats:
            schema = _for_these_labels(stats, table, settings)
        else:
            schema = _infer_schema(preprocessor, table, settings, dialect)
        write_json(folder / "schema.json", schema)
        _encode(rows, Encoder(preprocessor, schema), folder)

    files = description_files(preprocessor.folder) if preprocessor.folder else []
    for role in preprocessor.file_roles:
        files += pc.struct_field(table[role], "path").drop_null().to_pylist()
    if isinstance(settings.label_names, str):
        files.append(Path(settings.label_names).expanduser())
    collate_settings = vars(type(preprocessor)).get("collate_settings", ())
    section = {
        name: value
        for name, value in (settings.preprocessor or {}).items()
        if name not in collate_settings
    }
    key = {
        "section": section_state(section),
        "rows": rows.folder.name,
        # A live feed gives other rows when its entry is built again.
        "head": settings.streaming and file_state([rows.folder / MANIFEST]),
        "files": file_state(files),
        "stats": stats,
        "labels": [getattr(settings, name) for name in LABEL_SETTINGS],
        "preprocessor": [type(preprocessor).__name__, preprocessor.cache_key()],
        "code": code_state(store_examples, preprocessor),
    }
    folder = Cache(settings.cache_dir, settings.shared_cache).entry("encoded", key, build)
    return StoredExamples(open_entry(folder), folder, rows)


def _infer_schema(
    preprocessor: Preprocessor, table: pa.Table, settings: DataSettings, dialect: Dialect
) -> Stats:
    """Infers the schema from the usable rows. Its `notes` go into the data report."""
    rows = _without_copying(table, table["reason"].is_null())
    inputs = [name for name in rows.column_names if name not in (*BOOKKEEPING, "label", "group")]
    stats: Stats = {"dialect": dialect, "inputs": inputs, "notes": []}
    if preprocessor.has_target:
        target, stats["notes"] = infer_target(rows["label"], settings, dialect)
        stats["target"] = asdict(target)
    return stats | preprocessor.survey(rows)


def _for_these_labels(stats: Stats, table: pa.Table, settings: DataSettings) -> Stats:
    """Returns a trained model's stats, with these labels' decimal mark if they show one."""
    target = stats.get("target", {})
    if target.get("kind") != "regression" or "label" not in table.column_names:
        return stats
    trained = [target["decimal"]] if target["decimal"] else target["marks"]
    marks = decimal_marks(pc.unique(table["label"]).drop_null()) or trained
    return stats | {"target": target | {"decimal": settings.decimal, "marks": marks}}


def _encode(stored: StoredRows, encoder: Encoder, folder: Path) -> None:
    rows = stored.dataset
    table = rows.data.table
    size = encoder.preprocessor.encode_batch_size
    processes = stored.source.settings.num_proc
    # One row is encoded first, to learn the columns. An error here also has a plain traceback.
    probe = encoder.encode(table.slice(no_reason(table["reason"]).argmax(), 1))
    assert probe is not None
    empty = probe.schema.empty_table()
    if processes == "auto":
        processes = min(ranks.cores(shared=False), len(rows) // (4 * size))
    arrow = rows.with_format("arrow")
    # Rows that share a file are encoded in the same batch, so that the file is decoded once.
    shared_role = stored.source.request.shared_role
    work = _rows_of_each_file(table[shared_role]) if shared_role else arrow

    def encode_batch(batch: pa.Table, index: list[int]) -> pa.Table:
        if shared_role:
            index = pc.list_flatten(batch["rows"]).to_pylist()
            batch = arrow[index]
        return encoder.encode(batch, index) or empty

    work.map(
        encode_batch,
        batched=True,
        with_indices=True,
        batch_size=size,
        writer_batch_size=size,
        remove_columns=work.column_names,
        num_proc=int(processes) if int(processes) > 1 else None,
        cache_file_name=str(folder / "part.arrow"),
        new_fingerprint=digest(folder.name),
        desc="Encoding",
    )


def _rows_of_each_file(files: pa.ChunkedArray) -> Dataset:
    rows = defaultdict(list)
    for number, file in enumerate(files):
        rows[file_identity(file.as_py())].append(number)
    return Dataset.from_dict({"rows": list(rows.values())}).with_format("arrow")


def _without_copying(table: pa.Table, chosen: pa.ChunkedArray) -> pa.Table:
    """Returns the chosen rows as slices, because the table may be larger than memory.

    Rows that are too scattered for that are copied.
    """
    edges = np.flatnonzero(np.diff(chosen.to_numpy(), prepend=False, append=False)).reshape(-1, 2)
    if len(edges) > 10_000:
        return table.filter(chosen)
    return pa.concat_tables(table.slice(start, end - start) for start, end in edges)
