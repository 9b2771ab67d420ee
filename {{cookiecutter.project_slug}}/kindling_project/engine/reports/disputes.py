"""Finds the labels that a run, or the runs of a sweep together, most confidently dispute.

With folds, a row is judged only by the runs that held it out. Otherwise every row is judged, and a
model may have memorised some of the wrong labels among its training rows.
"""

from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from .. import ranks
from ..errors import UserError
from ..modules.task import BaseTask
from ..preparation.corrections import as_written
from ..preparation.prepare import Prepared
from ..preparation.splits import SPLITS
from ..preprocessing.targets import Target
from ..runs.folder import finished_runs, open_run
from ..runs.raw_config import RawConfig
from ..runs.saved import open_config, open_data
from ..runs.weights import open_model
from ..sources.cells import FILE, as_text
from ..training.scoring import score

MAX_ROWS = 10_000


def find_disputes(folder: Path, overrides: RawConfig) -> pa.Table | None:
    """Returns the table of disputed labels for a person to fill in. Ranks other than 0 get None."""
    # For each example, these add up the predictions of the runs that judge it, and count the runs.
    sums = np.zeros(())
    counts = np.zeros((), int)
    first = None
    for finished in finished_runs(folder)[0]:
        run = open_run(finished.path, overrides["checkpoint"])
        if run.record.get("own_loaders"):
            raise UserError("audit.py cannot read the rows of a data module of your own.")
        config = open_config(run, overrides)
        datamodule = open_data(config, run, test_rows="held out")
        prepared = datamodule.data.prepared
        target = prepared.encoder.target
        if target is None:
            raise UserError("audit.py needs a task whose rows have a class, labels or a number.")
        first = first or prepared
        if not prepared.source.equals(first.source):
            raise UserError(f"The runs in {folder} have different data. Audit one sweep at a time.")
        judged = prepared.held_out
        task = cast(BaseTask, open_model(config, run))
        score(config, run, datamodule, task)
        if ranks.rank() == 0:
            predictions = np.zeros((len(judged), target.width))
            predictions[judged] = _predictions(task.outputs["logits"].double(), target)
            sums = sums + predictions
            counts = counts + judged
    assert first is not None
    if ranks.rank():
        return None
    examples = np.flatnonzero(counts)
    return _table(first, examples, sums[examples] / counts[examples, None])


def _predictions(logits: Tensor, target: Target) -> np.ndarray:
    """Returns probabilities, or for regression the numbers in the label's own units."""
    if target.kind == "regression":
        return (logits[:, None] * target.std + target.mean).numpy()
    return (logits.softmax(1) if target.kind == "classes" else logits.sigmoid()).numpy()


def _table(data: Prepared, examples: np.ndarray, predictions: np.ndarray) -> pa.Table:
    """Lists the disputed examples, the most confident first.

    `confidence` says by how much the model prefers its own answer to the label. For regression, it
    is the error as a multiple of the median error.
    """
    target = data.encoder.target
    labels = data.examples.column("label").take(examples)
    assert target is not None
    names = np.array(target.names)
    if target.kind == "regression":
        errors = np.abs(predictions[:, 0] - labels.to_numpy())
        confidence = errors / (np.median(errors) or 1)
        disputed = confidence > 5
    elif target.kind == "classes":
        confidence = predictions.max(1) - predictions[np.arange(len(labels)), labels.to_numpy()]
        disputed = confidence > 0
    else:
        truth = np.zeros(predictions.shape)
        truth[pc.list_parent_indices(labels).to_numpy(), pc.list_flatten(labels).to_numpy()] = 1
        confidence = 2 * np.abs(predictions - truth).max(1) - 1
        disputed = confidence > 0
    order = np.argsort(-confidence, kind="stable")[: min(disputed.sum(), MAX_ROWS)]

    def suggest(prediction: np.ndarray) -> str:
        if target.kind == "regression":
            return f"{prediction[0]:.6g}"
        if target.kind == "classes":
            return str(names[prediction.argmax()])
        return (target.separator or "|").join(names[prediction > 0.5])

    source = data.source.take(data.examples.column("index").to_numpy()[examples[order]])
    text = pa.string()
    empty = pa.nulls(len(order), text)
    if data.report["fold_split"]:
        splits = ["held out"] * len(order)
    else:
        splits = [SPLITS[split] for split in data.splits[examples[order]]]
    columns = {
        "row": source["row"],
        "label": pa.array(map(as_written, source["label"].to_pylist()), text),
        "suggested": pa.array(map(suggest, predictions[order]), text),
        "confidence": confidence[order].round(4),
        "corrected": empty,
        "drop": empty,
        "split": pa.array(splits, text),
    }
    for name in data.stats["inputs"]:
        if source[name].type != FILE:
            columns[name] = pc.utf8_slice_codeunits(as_text(source[name]), 0, 2000)
    return pa.table(columns)
