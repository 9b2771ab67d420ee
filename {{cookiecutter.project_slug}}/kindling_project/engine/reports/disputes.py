"""Finds the labels that a run, or the runs of a sweep together, most confidently dispute.

With folds, a row is judged only by the runs that held it out. Otherwise every row is judged, and a
model has learnt some of its training rows' errors by heart.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .. import ranks
from ..errors import UserError
from ..preparation.corrections import as_written
from ..preparation.prepare import Prepared
from ..preparation.splits import SPLITS
from ..preprocessing.targets import Target
from ..runs.folder import finished_runs
from ..runs.raw_config import RawConfig
from ..runs.saved import open_config, open_data, open_model
from ..sources.cells import FILE, as_text
from ..training.scoring import score

MOST_ROWS = 10_000


def find_disputes(folder: Path, overrides: RawConfig) -> pa.Table | None:
    """On rank 0, the table for a person to fill in."""
    sums: Any = 0
    counts: Any = 0
    first = None
    for run in finished_runs(folder)[0]:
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
        task: Any = open_model(config, run)
        score(config, run, datamodule, task)
        if ranks.rank() == 0:
            beliefs = np.zeros((len(judged), target.width))
            beliefs[judged] = _beliefs(task.outputs["logits"].double(), target)
            sums, counts = sums + beliefs, counts + judged
    assert first is not None
    if ranks.rank():
        return None
    examples = np.flatnonzero(counts)
    return _table(first, examples, sums[examples] / counts[examples, None])


def _beliefs(logits: Any, target: Target) -> np.ndarray:
    if target.kind == "regression":
        return (logits[:, None] * target.std + target.mean).numpy()
    return (logits.softmax(1) if target.kind == "classes" else logits.sigmoid()).numpy()


def _table(data: Prepared, examples: np.ndarray, beliefs: np.ndarray) -> pa.Table:
    """`confidence` is by how much the model prefers its answer; for numbers, in typical errors."""
    target = data.encoder.target
    labels = data.examples.column("label").take(examples)
    assert target is not None
    names = np.array(target.names)
    if target.kind == "regression":
        errors = np.abs(beliefs[:, 0] - labels.to_numpy())
        confidence = errors / (np.median(errors) or 1)
        disputed = confidence > 5
    elif target.kind == "classes":
        confidence = beliefs.max(1) - beliefs[np.arange(len(labels)), labels.to_numpy()]
        disputed = confidence > 0
    else:
        truth = np.zeros(beliefs.shape)
        truth[pc.list_parent_indices(labels).to_numpy(), pc.list_flatten(labels).to_numpy()] = 1
        confidence = 2 * np.abs(beliefs - truth).max(1) - 1
        disputed = confidence > 0
    order = np.argsort(-confidence, kind="stable")[: min(disputed.sum(), MOST_ROWS)]
    suggest = {
        "regression": lambda own: f"{own[0]:.6g}",
        "classes": lambda own: str(names[own.argmax()]),
        "multi_label": lambda own: (target.separator or "|").join(names[own > 0.5]),
    }[target.kind]
    source = data.source.take(data.examples.column("index").to_numpy()[examples[order]])
    empty, text = pa.nulls(len(order), pa.string()), pa.string()
    held = data.report["fold_split"]
    splits = [held or SPLITS[split] for split in data.splits[examples[order]]]
    columns = {
        "row": source["row"],
        "label": pa.array(map(as_written, source["label"].to_pylist()), text),
        "suggested": pa.array(map(suggest, beliefs[order]), text),
        "confidence": confidence[order].round(4),
        "corrected": empty,
        "drop": empty,
        "split": pa.array(["held out" if held else split for split in splits], text),
    }
    inputs = [name for name in data.stats["inputs"] if source[name].type != FILE]
    return pa.table(
        columns | {name: pc.utf8_slice_codeunits(as_text(source[name]), 0, 2000) for name in inputs}
    )
