"""Test rows as a person can judge them: the input, the true answer and the model's."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lightning.fabric.utilities import move_data_to_device

from ..errors import UserError
from ..modules.task import BaseTask
from ..preparation.prepare import Prepared
from ..preprocessing.encoding import Encoder
from ..preprocessing.rows import Rows
from ..runs.predicting import predict_encoded
from ..sources.base import BOOKKEEPING, FEATURE
from ..sources.cells import FILE, LIST_MARK, items
from .charts import line_chart
from .pages import number

MOST_CHARACTERS, MOST_CELLS = 600, 30


@torch.inference_mode()
def show_rows(
    task: BaseTask, data: Prepared, examples: np.ndarray, size: int
) -> list[dict[str, Any]]:
    """A card for each example. The model is given `size` rows at a time."""
    cards = []
    for start in range(0, len(examples), size):
        rows = Rows(data.examples, examples[start : start + size])
        source = pa.concat_tables(data.source.slice(row, 1) for row in rows.array("index"))
        batch = data.encoder.collate(rows)
        views = task.draw(move_data_to_device(batch, task.device))
        predictions = [{}] * len(rows) if views else _predictions(task, data, source)
        pictures = list(data.encoder.preprocessor.pictures(batch))
        for n, record in enumerate(source.to_pylist()):
            view = views[n] if views else {}
            cells = {} if views else _cells(record, data)
            if pictures:
                pictures[n]["boxes"] += view.get("boxes", [])
            cards.append(
                {
                    "row": record["row"],
                    "image": pictures[n] if pictures else None,
                    "chart": line_chart(view.get("title", ""), view.get("lines", {})),
                    "cells": {k: _shown(v) for k, v in list(cells.items())[:MOST_CELLS] if v},
                    "prediction": {
                        k: _shown(v) for k, v in predictions[n].items() if v not in (None, [])
                    },
                }
            )
    return cards


def _cells(record: dict[str, Any], data: Prepared) -> dict[str, Any]:
    cells = {
        name.removeprefix(FEATURE): items(cell) if LIST_MARK in cell else cell
        for name in data.source.column_names
        if data.source[name].type != FILE and name not in (*BOOKKEEPING, "position")
        if (cell := "" if record[name] is None else str(record[name]))
    }
    words = cells.get("text")
    tags = cells.get("label")
    target = data.encoder.target
    if target and target.numbered and record["label"]:
        indices = target.encode(pa.array([record["label"]]))[0].to_pylist()
        cells["label"] = [target.names[index] for index in np.ravel(indices)]
    elif isinstance(words, list) and isinstance(tags, list):
        pairs = zip(words, cells.pop("label"), strict=False)
        cells["text"] = " ".join(word if tag == "O" else f"{word}[{tag}]" for word, tag in pairs)
    return cells


def _predictions(task: BaseTask, data: Prepared, source: pa.Table) -> list[dict[str, Any]]:
    """By predict.py's path, so without the answers."""
    preprocessor = data.encoder.preprocessor
    encoder = Encoder(preprocessor, data.stats, predicting=True)
    rows = source.drop_columns([n for n in preprocessor.answer_roles if n in source.column_names])
    try:
        return predict_encoded(task, encoder, encoder.encode_now(rows), len(rows)).to_pylist()
    except (NotImplementedError, UserError):  # Not every task can predict.
        return [{}] * len(rows)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        value = " ".join(_shown(item) for item in value.values() if not isinstance(item, int))
    elif isinstance(value, list):
        value = "; ".join(map(_shown, value))
    text = number(value) if isinstance(value, float) else str(value)
    return text if len(text) <= MOST_CHARACTERS else text[:MOST_CHARACTERS] + "…"
