"""Runs an exported model, and reads its settings.

export.py copies this file into the export's `usage` folder, so it imports nothing from the project.
"""

import importlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).parents[1]

#: A row of input, or a prediction for one.
Row = dict[str, Any]


@cache
def settings() -> Row:
    return json.loads((FOLDER / "preprocessing.json").read_bytes())


@cache
def load(name: str) -> Any:
    """One of transformers' Auto classes, from this folder."""
    return getattr(importlib.import_module("transformers"), name).from_pretrained(FOLDER)


@cache
def _session() -> Any:
    return importlib.import_module("onnxruntime").InferenceSession(FOLDER / "model.onnx")


@cache
def _timm() -> Any:
    return (
        importlib.import_module("timm").create_model(f"local-dir:{FOLDER}", pretrained=True).eval()
    )


def run(inputs: Row, auto_class: str = "") -> dict[str, np.ndarray]:
    """The model's outputs by name, whichever form it was exported in."""
    if (FOLDER / "model.onnx").exists():
        found = _session().run(
            None, {own.name: inputs[own.name] for own in _session().get_inputs()}
        )
        return dict(zip((own.name for own in _session().get_outputs()), found, strict=True))
    torch = importlib.import_module("torch")
    tensors = {name: torch.as_tensor(values) for name, values in inputs.items()}
    with torch.inference_mode():
        if "architecture" in json.loads((FOLDER / "config.json").read_bytes()):
            return {"logits": _timm()(*tensors.values()).numpy()}
        return {k: v.numpy() for k, v in load(auto_class)(**tensors).items() if torch.is_tensor(v)}


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def answers(logits: np.ndarray) -> list[Row]:
    """For each row a class and its score, several labels and theirs, or a number."""
    target = settings()["target"]
    names = np.array(target["names"])
    if target["kind"] == "regression":
        return [{"prediction": value} for value in logits[:, 0].tolist()]
    if target["kind"] == "classes":
        return [
            {"prediction": str(names[row.argmax()]), "score": float(row.max())}
            for row in softmax(logits)
        ]
    return [
        {"prediction": names[row > 0].tolist(), "score": (1 / (1 + np.exp(-row[row > 0]))).tolist()}
        for row in logits
    ]
