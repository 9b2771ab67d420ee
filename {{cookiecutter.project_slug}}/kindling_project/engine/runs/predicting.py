"""Turns input rows into a table of predictions. Every row, usable or not, keeps its place in it."""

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

#: The most text that is encoded at once. Tokenizing needs many times the text's size in memory.
PIECE_BYTES = 1 << 21


@torch.inference_mode()
def predict_encoded(task: Any, encoder: Encoder, encoded: Encoded, batch_size: int) -> pa.Table:
    """Returns the task's predictions and an `error` column. With no usable row, only the latter."""
    examples, usable, errors = encoded
    if not len(usable):
        return pa.table({"error": errors})
    outputs = []
    trim = Trimmer()
    for start in range(0, len(usable), batch_size):
        batch = encoder.collate(Rows(examples, usable[start : start + batch_size], predicting=True))
        output = task.predict(move_data_to_device(batch, task.device))
        outputs.append(pa.table(apply_to_collection(output, Tensor, Tensor.tolist)))
        trim()
    predictions = pa.concat_tables(outputs, promote_options="permissive")
    is_usable = no_reason(errors)
    # An unusable row gets a null position, for which `take` gives a row of nulls.
    positions = pa.array(is_usable.cumsum() - 1, mask=~is_usable)
    return predictions.take(positions).append_column("error", errors)


def pieces(
    tables: Iterator[pa.Table], encoder: Encoder, size: int, needs_all_rows: bool
) -> Iterator[tuple[pa.Table, Callable[[], Encoded]]]:
    """Splits the input into pieces, and yields each one's rows with a function that encodes them.

    Every rank sees every piece, but calls the function only for the pieces that it predicts.
    """
    if not needs_all_rows:
        for table in tables:
            for rows in _slices(table, size):
                yield rows, partial(encoder.encode_now, rows)
        return
    rows = concatenate(list(tables))
    examples, usable, errors = encoder.encode_now(rows)
    usable_before = np.append(0, no_reason(errors).cumsum())
    for start in range(0, len(rows), size):
        end = min(start + size, len(rows))
        usable_in_piece = usable[usable_before[start] : usable_before[end]]
        yield rows[start:end], partial(Encoded, examples, usable_in_piece, errors[start:end])


def _slices(table: pa.Table, size: int) -> Iterator[pa.Table]:
    """Yields slices of `size` rows, or of fewer if their text would exceed PIECE_BYTES."""
    start = 0
    while start < len(table):
        rows = table.slice(start, size)
        while len(rows) > 1 and "text" in rows.column_names and rows["text"].nbytes > PIECE_BYTES:
            rows = rows.slice(0, len(rows) // 2)
        yield rows
        start += len(rows)


def with_one_schema(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Gives all tables the schema of the first one that has a usable row.

    Earlier tables lack the columns of the predictions, so they are held back until those are known.
    """
    held = []
    schema = None
    for table in tables:
        held.append(table)
        if schema is None and table["error"].null_count:
            schema = table.schema
        if schema is not None:
            merged = pa.concat_tables([schema.empty_table(), *held], promote_options="permissive")
            held = []
            yield merged.cast(schema)
    yield from held
