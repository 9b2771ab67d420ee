"""Finds the columns that a table's model relies on, by shuffling each and watching the loss."""

import numpy as np
import pyarrow as pa
import torch
from lightning.fabric.utilities import move_data_to_device

from ..modules.task import BaseTask
from ..pipeline import PreparedData
from ..preprocessing.rows import Rows
from ..sources.base import FEATURE
from ..sources.cells import with_column

MOST_ROWS = 2000
MOST_COLUMNS = 100


@torch.inference_mode()
def importances(task: BaseTask, data: PreparedData) -> list[tuple[str, float]]:
    """Returns each column's name with the rise of the validation loss, the largest first."""
    prepared = data.prepared
    names = [name for name in prepared.stats["inputs"] if name.startswith(FEATURE)]
    generator = np.random.default_rng(0)
    examples = generator.permutation(prepared.rows("validation"))[:MOST_ROWS]
    if not prepared.encoder.target or not 1 < len(names) <= MOST_COLUMNS or len(examples) < 10:
        return []
    source = prepared.source.take(Rows(prepared.examples, examples).array("index"))

    def loss(table: pa.Table) -> float:
        encoded = prepared.encoder.encode_now(table)
        batch = prepared.encoder.collate(Rows(encoded.examples, encoded.usable))
        return float(task.step(move_data_to_device(batch, task.device))["loss"])

    usual, order = loss(source), generator.permutation(len(source))
    rises = {
        data.column_names.get(name, name): loss(with_column(source, name, source[name].take(order)))
        - usual
        for name in names
    }
    return sorted(rises.items(), key=lambda item: -item[1])
