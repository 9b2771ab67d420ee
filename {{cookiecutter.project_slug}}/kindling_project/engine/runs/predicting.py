"""Turns input rows into a table of predictions. Every row, usable or not, keeps its place in it."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lightning import LightningModule
from lightning.fabric.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor

from .. import ranks
from ..batches.evaluation import cut_into_batches, in_order
from ..errors import UserError
from ..memory import Trimmer
from ..modules.spreading import wait_for_others
from ..modules.task import BaseTask
from ..ordinary.datamodule import OrdinaryDataModule
from ..preprocessing.encoding import Encoded, Encoder
from ..preprocessing.rows import Rows
from ..seeding import TRANSFER_HOOKS
from ..sources.base import no_reason
from ..sources.cells import concatenate

#: The most text that is encoded at once. Tokenizing needs many times the text's size in memory.
PIECE_BYTES = 1 << 21


def check_can_predict(module: LightningModule) -> None:
    if isinstance(module, BaseTask):
        if type(module).predict is BaseTask.predict and _inherits_predict_step(module):
            raise UserError(f"{type(module).__name__} needs a predict(batch) method.")
    elif not hasattr(module, "predict") and _inherits_predict_step(module):
        raise UserError(f"{type(module).__name__} needs a predict_step(batch, batch_idx) method.")


def _inherits_predict_step(module: LightningModule) -> bool:
    return type(module).predict_step in (BaseTask.predict_step, LightningModule.predict_step)


@torch.inference_mode()
def predict_batch(module: Any, batch: object, index: int, loader: int = 0) -> pa.Table:
    """Calls the module's `predict_step`, or else its `predict`, and names the result's columns."""
    if _inherits_predict_step(module):
        output = module.predict(batch)
    else:
        count = len(inspect.signature(module.predict_step).parameters)
        output = module.predict_step(*(batch, index, loader)[:count])
    if isinstance(output, tuple):
        names = getattr(output, "_fields", [f"prediction_{n}" for n in range(len(output))])
        output = dict(zip(names, output, strict=True))
    columns = dict(output) if isinstance(output, Mapping) else {"prediction": output}
    try:
        return pa.table(apply_to_collection(columns, (Tensor, np.ndarray), lambda x: x.tolist()))
    except (pa.ArrowException, TypeError) as error:
        raise UserError(
            f"{type(module).__name__} must predict an item for each row, as a tensor, a list, or a "
            f"dictionary or tuple of those: {error}"
        ) from error


def predict_loaders(module: LightningModule, datamodule: OrdinaryDataModule) -> Iterator[pa.Table]:
    """Yields the predictions for a data module of the user's, on rank 0. Rows are numbered from 0.

    The ranks take the batches in turn.
    """
    before, transfer, after = (
        vars(datamodule).get(name) or getattr(module, name) for name in TRANSFER_HOOKS
    )
    first_row = 0
    for number, loader in enumerate(datamodule.prediction_loaders()):
        batches = enumerate(loader)
        while one_for_each_rank := list(itertools.islice(batches, ranks.world_size())):
            done = []
            for index, batch in one_for_each_rank[ranks.rank() :][:1]:
                batch = after(transfer(before(batch, number), module.device, number), number)
                done.append(predict_batch(module, batch, index, number))
            wait_for_others(module)
            for table in itertools.chain(*ranks.gather(done)):
                rows = np.arange(first_row, first_row + len(table)).astype(str)
                first_row += len(table)
                table = table.add_column(0, "row", pa.array(rows))
                yield table.append_column("error", pa.nulls(len(table), pa.string()))


@torch.inference_mode()
def predict_encoded(
    task: Any,
    encoder: Encoder,
    encoded: Encoded,
    batch_size: int,
    fits_size: bool,
    predicting: bool = True,
) -> pa.Table:
    """Returns the task's predictions and an `error` column. With no usable row, only the latter.

    With `fits_size`, the batches are those of `data.eval_batch_size=auto`.
    """
    examples, usable, errors = encoded
    if not len(usable):
        return pa.table({"error": errors})

    def collate(rows: np.ndarray) -> object:
        return encoder.collate(Rows(examples, rows, predicting=predicting))

    batches = in_order(len(usable), batch_size)
    if fits_size:
        generates = encoder.target is None
        batches = cut_into_batches(
            examples, usable, encoder.preprocessor, collate, batch_size, generates
        )
    outputs: list[pa.Table] = []
    trim = Trimmer()
    for places in batches:
        batch = move_data_to_device(collate(usable[places]), task.device)
        outputs.append(predict_batch(task, batch, len(outputs)))
        trim()
    predictions = pa.concat_tables(outputs, promote_options="permissive")
    predictions = predictions.take(np.argsort(np.concatenate(batches)))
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
            yield merged.select(schema.names).cast(schema)
    yield from held
