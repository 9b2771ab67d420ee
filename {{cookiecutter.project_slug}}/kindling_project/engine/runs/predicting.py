"""Rows of text to a table of predictions, with a row for each: usable or not, and in order."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor

from ..memory import Trimmer
from ..preprocessing.encoding import Encoded, Encoder
from ..preprocessing.rows import Rows
from ..sources.base import no_reason
from ..sources.cells import concatenate

PIECE_BYTES = 1 << 21


@torch.inference_mode()
def predict_encoded(task: Any, encoder: Encoder, encoded: Encoded, batch_size: int) -> pa.Table:
    """The task's columns, if any row is usable, and `error`."""
    examples, usable, errors = encoded
    if not len(usable):
        return pa.table({"error": errors})
    outputs, trim = [], Trimmer()
    for start in range(0, len(usable), batch_size):
        batch = encoder.collate(Rows(examples, usable[start : start + batch_size], predicting=True))
        output = task.predict(move_data_to_device(batch, task.device))
        outputs.append(pa.table(apply_to_collection(output, Tensor, Tensor.tolist)))
        trim()
    found = pa.concat_tables(outputs, promote_options="permissive")
    good = no_reason(errors)
    return found.take(pa.array(good.cumsum() - 1, mask=~good)).append_column("error", errors)


def pieces(
    tables: Iterator[pa.Table], encoder: Encoder, size: int, needs_all_rows: bool
) -> Iterator[tuple[pa.Table, Callable[[], Encoded]]]:
    """Each piece's rows, and a function that encodes it. Only its own rank calls that."""
    if not needs_all_rows:
        for table in tables:
            for rows in _slices(table, size):
                yield rows, partial(encoder.encode_now, rows)
        return
    rows = concatenate(list(tables))
    examples, usable, errors = encoder.encode_now(rows)
    before = np.append(0, no_reason(errors).cumsum())
    for start in range(0, len(rows), size):
        end = min(start + size, len(rows))
        own = usable[before[start] : before[end]]
        yield rows[start:end], partial(Encoded, examples, own, errors[start:end])


def _slices(table: pa.Table, size: int) -> Iterator[pa.Table]:
    """Of `size` rows, or fewer where their text is long. A token takes many times its bytes."""
    start = 0
    while start < len(table):
        rows = table.slice(start, size)
        while len(rows) > 1 and "text" in rows.column_names and rows["text"].nbytes > PIECE_BYTES:
            rows = rows.slice(0, len(rows) // 2)
        yield rows
        start += len(rows)


def with_one_schema(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Pieces with no usable row wait until the other columns are known."""
    held, schema = [], None
    for table in tables:
        held.append(table)
        if schema is None and table["error"].null_count:
            schema = table.schema
        if schema is not None:
            merged = pa.concat_tables([schema.empty_table(), *held], promote_options="permissive")
            held = []
            yield merged.cast(schema)
    yield from held
