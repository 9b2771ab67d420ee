"""Learns how a file spells its numbers and dates, before its first rows are passed on."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from ..errors import UserError
from ..files import writing
from .cells import Cells, Respell
from .samples import Sample

#: A file's batches wait in memory up to this size, and in a temporary file beyond it.
IN_MEMORY = 1 << 26

Spelling = dict[str, Respell]
#: Gives a batch's columns of text that may hold numbers or dates.
Columns = Callable[[pa.Table], dict[str, Cells]]
Learn = Callable[[dict[str, Cells]], Spelling]


def after_reading_all(
    tables: Iterator[pa.Table], columns: Columns, learn: Learn
) -> Iterator[tuple[pa.Table, Spelling]]:
    """Each batch, with the spelling that the whole file shows. The file is parsed only once."""
    sample, sizes = Sample(), []
    with tempfile.SpooledTemporaryFile(IN_MEMORY) as spool:
        for table in tables:
            for name, cells in columns(table).items():
                sample.add(name, cells)
            with writing(Path(tempfile.gettempdir())):
                sizes.append(spool.write(_serialized(table)))
        spelling = learn(sample.columns)
        spool.seek(0)
        for size in sizes:
            yield pa.ipc.open_stream(spool.read(size)).read_all(), spelling


def while_reading(
    tables: Iterator[pa.Table], columns: Columns, learn: Learn, place: str
) -> Iterator[tuple[pa.Table, Spelling]]:
    """For a stream, which may never end. It stops if it contradicts how earlier rows were read."""
    sample, spelling = Sample(), Spelling()
    for table in tables:
        earlier = dict(sample.columns)
        grown = [sample.add(name, cells) for name, cells in columns(table).items()]
        if any(grown):
            before, spelling = spelling, learn(sample.columns)
            for name, values in earlier.items():
                texts = values.to_pylist()
                readings = [own.get(name, list)(texts) for own in (before, spelling)]
                for text, old, new in zip(texts, *readings, strict=True):
                    if old != new and text != new:
                        raise UserError(
                            f"Column {name!r} of {place} holds {text!r}, and later rows show that "
                            f"it means {new}. Set data.decimal or data.day_first."
                        )
        yield table, spelling


def _serialized(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()
