"""Reads ahead in a file to infer how it writes numbers and dates, before its rows are used."""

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
#: Returns a batch's text columns that may hold numbers or dates.
TextColumns = Callable[[pa.Table], dict[str, Cells]]
Learn = Callable[[dict[str, Cells]], Spelling]


def after_reading_all(
    tables: Iterator[pa.Table], columns: TextColumns, learn: Learn
) -> Iterator[tuple[pa.Table, Spelling]]:
    """Yields each batch with the spelling inferred from the whole file, which is parsed once."""
    sample = Sample()
    sizes = []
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
    tables: Iterator[pa.Table], columns: TextColumns, learn: Learn, place: str
) -> Iterator[tuple[pa.Table, Spelling]]:
    """Yields each batch with the spelling inferred so far. This suits a stream that never ends.

    It raises an error if later rows show that earlier rows were misread.
    """
    sample = Sample()
    spelling: Spelling = {}
    for table in tables:
        earlier_values = dict(sample.columns)
        grown = [sample.add(name, cells) for name, cells in columns(table).items()]
        if any(grown):
            earlier_spelling = spelling
            spelling = learn(sample.columns)
            for name, values in earlier_values.items():
                texts = values.to_pylist()
                old_readings = earlier_spelling[name](texts) if name in earlier_spelling else texts
                new_readings = spelling[name](texts) if name in spelling else texts
                for text, old, new in zip(texts, old_readings, new_readings, strict=True):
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
