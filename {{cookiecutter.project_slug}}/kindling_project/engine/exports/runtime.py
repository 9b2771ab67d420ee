"""Runs an exported model, and reads its settings.

export.py copies this file into the export's `usage` folder, with the modules that it imports.
"""

import importlib
import json
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numpy as np

from ..sources.names import column_key
from .decisions import Decision

FOLDER = Path(__file__).parents[1]

#: A row of input, or a prediction for one.
Row = dict[str, Any]


@cache
def settings() -> Row:
    return json.loads((FOLDER / "preprocessing.json").read_bytes())


@cache
def load(name: str) -> Any:
    """Loads a tokenizer or a model from the export, with the named Auto class of transformers."""
    auto_class = getattr(importlib.import_module("transformers"), name)
    if not name.startswith("AutoModel"):
        return auto_class.from_pretrained(FOLDER)
    if not (FOLDER / "adapter_config.json").exists():
        return auto_class.from_pretrained(FOLDER, dtype="float32")
    adapter = json.loads((FOLDER / "adapter_config.json").read_bytes())
    base = auto_class.from_pretrained(
        adapter["base_model_name_or_path"],
        revision=adapter["revision"],
        config=load("AutoConfig"),
        dtype="float32",
        ignore_mismatched_sizes=True,
    )
    return (
        importlib.import_module("peft").PeftModel.from_pretrained(base, FOLDER).merge_and_unload()
    )


@cache
def _session() -> Any:
    return importlib.import_module("onnxruntime").InferenceSession(FOLDER / "model.onnx")


@cache
def _timm() -> Any:
    timm = importlib.import_module("timm")
    return timm.create_model(f"local-dir:{FOLDER}", pretrained=True).eval()


def run(inputs: Row, auto_class: str = "") -> dict[str, np.ndarray]:
    """Returns the model's outputs by name, whichever format it was exported in."""
    if (FOLDER / "model.onnx").exists():
        session = _session()
        results = session.run(None, {item.name: inputs[item.name] for item in session.get_inputs()})
        names = [item.name for item in session.get_outputs()]
        return dict(zip(names, results, strict=True))
    torch = importlib.import_module("torch")
    tensors = {name: torch.as_tensor(values) for name, values in inputs.items()}
    with torch.inference_mode():
        is_timm = "architecture" in json.loads((FOLDER / "config.json").read_bytes())
        if is_timm:
            return {"logits": _timm()(*tensors.values()).numpy()}
        outputs = load(auto_class)(**tensors)
        return {name: value.numpy() for name, value in outputs.items() if torch.is_tensor(value)}


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


def answers(logits: np.ndarray) -> list[Row]:
    """Returns each row's number, or its classes with their calibrated probabilities."""
    if settings()["target"]["kind"] == "regression":
        return [{"prediction": value} for value in logits[:, 0].tolist()]
    columns = Decision(**settings()["decision"]).answers(logits, settings().get("top_k"))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def by_role(row: Row) -> Row:
    """Adds each role's name for the column that had that role in training."""
    cells = {column_key(name): cell for name, cell in row.items()}
    names = {role: column_key(name) for role, name in settings()["column_names"].items()}
    if "feature:label" in settings()["inputs"]:  # A column of that name is not the label.
        names.pop("label", None)
    return row | {role: cells[key] for role, key in names.items() if key in cells}


def row_by_row(predict: Callable[[list[Row]], list[Row]]) -> Callable[[list[Row]], list[Row]]:
    """Lets rows have the training data's column names. One that lacks an input gets an error."""

    def lacks(row: Row) -> str | None:
        empty = (role for role in settings()["required"] if not str(row.get(role) or "").strip())
        return next(empty, None)

    @wraps(predict)
    def checked(rows: list[Row]) -> list[Row]:
        rows = list(map(by_role, rows))
        usable = [row for row in rows if not lacks(row)]
        results = iter(predict(usable) if usable else ())
        return [
            {"prediction": None, "error": f"missing {lacks(row)}"} if lacks(row) else next(results)
            for row in rows
        ]

    return checked
