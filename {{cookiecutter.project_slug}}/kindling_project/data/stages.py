"""The two costly stages of preparation, each kept in the cache as a Hugging Face dataset."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, concatenate_datasets

from .. import ranks
from ..files import read_json, write_json
from ..pretrained import description_files
from .cache import Cache, code_state, digest, file_state
from .checks import check_dropped
from .corrections import correct
from .encoding import Encoder, file_identity, survey
from .preprocessor import Preprocessor, Stats
from .settings import DataSettings, ReadingSettings
from .sources import custom
from .sources.base import Part, Request
from .sources.locate import Locator
from .sources.standard import add_reason, read_rows, with_whole_paths


def read(
    parts: list[Part], request: Request, settings: DataSettings, cache: Cache, origin: object
) -> Path:
    """Stores the sources' rows. `origin` is whatever else they depend on."""

    def build(folder: Path) -> None:
        tables: Iterable[pa.Table] = read_rows(parts, request, settings)
        if settings.streaming:
            tables = _heads(parts, request, settings)
        _write(folder / "all.arrow", tables)
        write_json(folder / "habits.json", request.habits)
        rows = _open(folder).data.table
        for file in corrections:
            rows = correct(rows, file, settings)
        reasons = _leave_out(rows, settings)
        if corrections or not reasons.equals(rows["reason"]):
            _write(folder / "rows.tmp", [rows.set_column(3, "reason", reasons)])
            del rows
            (folder / "rows.tmp").replace(folder / "all.arrow")

    given = settings.corrections or []
    corrections = [
        Path(file).expanduser() for file in ([given] if isinstance(given, str) else given)
    ]
    maps = [name for name in (settings.map, *(part.map for part in parts)) if name]
    key = [
        [(part.state, part.split, part.map, request.file_roles and part.folder) for part in parts],
        [asdict(request), origin, code_state(read, Locator, *map(custom.find_function, maps))],
        [getattr(settings, field.name) for field in fields(ReadingSettings)],
        maps and request.file_roles and not settings.streaming and _named_files(parts, request),
        settings.subset and (settings.subset, settings.split.seed),
        settings.streaming and settings.stream_head,
        file_state(corrections),
    ]
    return cache.entry("rows", key, build)


def _named_files(parts: list[Part], request: Request) -> str:
    """The state of the files that a function of the user's may read, and put into the rows."""
    tables = (with_whole_paths(table, part, request) for part in parts for table in part.read())
    columns = (t[name] for t in tables for name in t.column_names if request.is_file_column(name))
    return file_state(
        path for c in columns if c.type == pa.string() for path in c.drop_null().to_pylist()
    )


def _heads(parts: list[Part], request: Request, settings: DataSettings) -> Iterable[pa.Table]:
    """The first `stream_head` training rows, and the other splits whole if they surely end."""
    for split, group in itertools.groupby(parts, lambda part: part.split):
        own = list(group)
        left = settings.stream_head if split == "train" or own[0].endless else sys.maxsize
        for table in read_rows(own, request, settings):
            yield table.slice(0, left)
            if (left := left - len(table)) <= 0:
                break


def _leave_out(rows: pa.Table, settings: DataSettings) -> pa.ChunkedArray:
    """Marks a test file with no labels, and the rows outside `data.subset`."""
    reasons, test = rows["reason"], pc.equal(rows["split"], "test")
    if "label" in rows.column_names and not pc.all(test).as_py():
        labelled = pc.any(pc.and_(test, rows["label"].is_valid())).as_py()
        if not labelled:
            reasons = add_reason(reasons, test, f"{custom.LEFT_OUT}: the test data has no labels")
    if settings.subset:
        usable = np.flatnonzero(reasons.is_null().to_numpy(False))
        outside = np.zeros(len(rows), bool)
        outside[
            np.random.default_rng(settings.split.seed).permutation(usable)[settings.subset :]
        ] = 1
        reasons = add_reason(reasons, outside, f"{custom.LEFT_OUT}: outside data.subset")
    return reasons


def encode(
    source: Path,
    preprocessor: Preprocessor,
    settings: DataSettings,
    cache: Cache,
    stats: Stats | None,
) -> tuple[Dataset, Dataset, Stats, str]:
    """The source's rows, their encoding, what the survey found, and the entry's name."""
    rows = _open(source)
    table = rows.data.table

    def build(folder: Path) -> None:
        check_dropped(table, table["reason"], settings)
        usable = table["reason"].is_null()
        found = stats or survey(preprocessor, _without_copying(table, usable), settings)
        found = {"habits": read_json(source / "habits.json")} | found
        write_json(folder / "survey.json", found)
        encoder, size = Encoder(preprocessor, found), preprocessor.encode_rows
        # One row first: it gives the columns, and an error here has a plain traceback.
        probe = encoder.encode(table.slice(pc.index(usable, True).as_py(), 1))
        assert probe is not None
        nothing = probe.schema.empty_table()
        processes = settings.num_proc
        if processes == "auto":
            processes = min(ranks.cores(shared=False), len(rows) // (4 * size))
        arrow = work = rows.with_format("arrow")
        if preprocessor.shared_role:
            work = _rows_of_each_file(table[preprocessor.shared_role])

        def encode_batch(batch: pa.Table, index: Any) -> pa.Table:
            if work is not arrow:
                index = pc.list_flatten(batch["rows"]).to_pylist()
                batch = arrow[index]
            return encoder.encode(batch, index) or nothing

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

    files = [
        path
        for role in preprocessor.file_roles
        for path in pc.struct_field(table[role], "path").drop_null().to_pylist()
    ]
    files += description_files(preprocessor.folder) if preprocessor.folder else []
    labels = ("target", "label_separator", "label_names", "merge_labels")
    key = [
        [source.name, file_state(files), stats, [getattr(settings, name) for name in labels]],
        [type(preprocessor).__name__, preprocessor.cache_key(), code_state(encode, preprocessor)],
        isinstance(settings.label_names, str)
        and file_state([Path(settings.label_names).expanduser()]),
    ]
    folder = cache.entry("encoded", key, build)
    return rows, _open(folder), read_json(folder / "survey.json"), folder.name


def _rows_of_each_file(files: pa.ChunkedArray) -> Dataset:
    rows = defaultdict(list)
    for number, file in enumerate(files):
        rows[file_identity(file.as_py())].append(number)
    return Dataset.from_dict({"rows": list(rows.values())}).with_format("arrow")


def _without_copying(table: pa.Table, chosen: pa.ChunkedArray) -> pa.Table:
    """The chosen rows as slices, unless they are scattered: the table may be larger than memory."""
    edges = np.flatnonzero(np.diff(chosen.to_numpy(), prepend=False, append=False)).reshape(-1, 2)
    if len(edges) > 10_000:
        return table.filter(chosen)
    return pa.concat_tables(table.slice(start, end - start) for start, end in edges)


def _write(path: Path, tables: Iterable[pa.Table]) -> None:
    tables = iter(tables)
    first = next(tables)
    with path.open("wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _open(folder: Path) -> Dataset:
    pieces = [Dataset.from_file(str(file)) for file in sorted(folder.glob("*.arrow"))]
    return pieces[0] if len(pieces) == 1 else concatenate_datasets(pieces)
