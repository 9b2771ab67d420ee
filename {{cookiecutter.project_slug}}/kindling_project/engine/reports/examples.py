"""Makes the report's cards. Each shows a test row's input, its true answer and the prediction."""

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

MAX_CHARACTERS = 600
MAX_CELLS = 30


@torch.inference_mode()
def show_rows(
    task: BaseTask, data: Prepared, examples: np.ndarray, size: int
) -> list[dict[str, object]]:
    """Returns a card for each example. The model is given `size` rows at a time."""
    cards: list[dict[str, object]] = []
    for start in range(0, len(examples), size):
        rows = Rows(data.examples, examples[start : start + size])
        source = pa.concat_tables(data.source.slice(row, 1) for row in rows.array("index"))
        batch = data.encoder.collate(rows)
        drawings = task.draw(move_data_to_device(batch, task.device))
        # A task's own drawings take the place of the rows' cells and predictions.
        predictions = [{}] * len(rows) if drawings else _predictions(task, data, source)
        pictures = list(data.encoder.preprocessor.pictures(batch))
        for n, record in enumerate(source.to_pylist()):
            drawing = drawings[n] if drawings else {}
            cells = [] if drawings else list(_cells(record, data).items())[:MAX_CELLS]
            prediction = {
                name: value
                for name, value in predictions[n].items()
                if value not in (None, [])
                and not _is_vector(value)
                and not name.startswith(("probability_", "top_"))
            }
            if pictures:
                pictures[n] = drawing.get("picture", pictures[n])
                pictures[n]["boxes"] += drawing.get("boxes", [])
            cards.append(
                {
                    "row": record["row"],
                    "image": pictures[n] if pictures else None,
                    "chart": line_chart(drawing.get("title", ""), drawing.get("lines", {})),
                    "cells": {name: _shown(cell) for name, cell in cells if cell},
                    "prediction": {name: _shown(value) for name, value in prediction.items()},
                }
            )
    return cards


def _is_vector(value: object) -> bool:
    return isinstance(value, list) and len(value) > 20 and isinstance(value[0], float)


def _cells(record: dict[str, object], data: Prepared) -> dict[str, object]:
    """Returns a row's cells as text or lists, except for files and bookkeeping columns."""
    cells: dict[str, object] = {}
    for name in data.source.column_names:
        if data.source[name].type == FILE or name in (*BOOKKEEPING, "position"):
            continue
        cell = "" if record[name] is None else str(record[name])
        if cell:
            cells[name.removeprefix(FEATURE)] = items(cell) if LIST_MARK in cell else cell

    if "messages" in cells:  # The end of a chat has the question and its answer.
        cells["messages"] = _shown(cells["messages"], from_end=True)
    words = cells.get("text")
    tags = cells.get("label")
    target = data.encoder.target
    if target and target.numbered and record["label"]:
        indices = target.encode(pa.array([record["label"]]))[0].to_pylist()
        cells["label"] = [target.names[index] for index in np.ravel(indices)]
    elif isinstance(words, list) and isinstance(tags, list):
        del cells["label"]
        pairs = zip(words, tags, strict=False)
        cells["text"] = " ".join(word if tag == "O" else f"{word}[{tag}]" for word, tag in pairs)
    return cells


def predictions_for(task: BaseTask, data: Prepared, examples: np.ndarray) -> list[object]:
    """Returns each example's `prediction`, as the report would show it."""
    source = data.source.take(Rows(data.examples, examples).array("index"))
    return [_shown(row.get("prediction") or "") for row in _predictions(task, data, source)]


def _predictions(task: BaseTask, data: Prepared, source: pa.Table) -> list[dict[str, object]]:
    """Predicts as predict.py does, so the model is not given the true answers."""
    preprocessor = data.encoder.preprocessor
    encoder = Encoder(preprocessor, data.stats, predicting=True)
    rows = source.drop_columns([n for n in preprocessor.answer_roles if n in source.column_names])
    try:
        encoded = encoder.encode_now(rows)
        return predict_encoded(task, encoder, encoded, len(rows), fits_size=False).to_pylist()
    except (NotImplementedError, UserError):  # Not every task can predict.
        return [{}] * len(rows)


def _shown(value: object, from_end: bool = False) -> str:
    if isinstance(value, dict):
        value = " ".join(_shown(item) for item in value.values() if not isinstance(item, int))
    elif isinstance(value, list):
        value = "; ".join(_shown(item, from_end) for item in value)
    text = number(value) if isinstance(value, float) else str(value)
    if from_end and len(text) > MAX_CHARACTERS:
        return "\u2026" + text[1 - MAX_CHARACTERS :]
    return text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + "…"
