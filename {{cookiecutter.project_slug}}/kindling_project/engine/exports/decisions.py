"""Turns a classifier's logits into calibrated probabilities and answers.

export.py copies this file, so it imports nothing from the project.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

#: Up to this many classes each get a column of probabilities.
MOST_COLUMNS = 20


@dataclass
class Decision:
    """The defaults leave the model's own probabilities and answers as they are."""

    names: list[str]
    multi_label: bool
    #: The calibrated logits are scale * logits + bias.
    scale: float = 1.0
    bias: list[float] = field(default_factory=lambda: [0.0])
    #: A label is given if its probability is above its threshold.
    thresholds: list[float] = field(default_factory=lambda: [0.5])
    #: Of two classes, this is the one that the threshold is for.
    positive: int = 1

    @property
    def has_thresholds(self) -> bool:
        return self.multi_label or len(self.names) == 2

    def calibrated(self, logits: np.ndarray) -> np.ndarray:
        return self.scale * logits.astype(float) + self.bias

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        logits = self.calibrated(logits)
        if self.multi_label:
            return np.exp(-np.logaddexp(0, -logits))
        weights = np.exp(logits - logits.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    def margins(self, logits: np.ndarray) -> np.ndarray:
        """Returns logits whose largest, or for several labels whose positive ones, are the answer.

        Among more than two classes the model's own choice stands, so a balanced sampler still
        favours the rare ones.
        """
        is_plain = self.scale == 1 and not any(self.bias) and set(self.thresholds) == {0.5}
        if is_plain or not self.has_thresholds:
            return logits
        thresholds = np.clip(self.thresholds, 1e-15, 1 - 1e-15)
        shifts = np.log(thresholds) - np.log1p(-thresholds)
        if not self.multi_label:
            shifts = shifts * (np.arange(2) == self.positive)
        return self.calibrated(logits) - shifts

    def answers(self, logits: np.ndarray, top_k: int | None = None) -> dict[str, Any]:
        """Returns the columns of the predictions."""
        names = np.array(self.names, object)
        probabilities, margins = self.probabilities(logits), self.margins(logits)
        columns: dict[str, Any] = {}
        if self.multi_label:
            columns["prediction"] = [names[row > 0].tolist() for row in margins]
            pairs = zip(probabilities, margins, strict=True)
            columns["score"] = [own[row > 0].tolist() for own, row in pairs]
        else:
            chosen = margins.argmax(1)
            columns["prediction"] = names[chosen].tolist()
            columns["score"] = probabilities[np.arange(len(chosen)), chosen].tolist()
        if len(names) <= MOST_COLUMNS:
            for name, column in zip(self.names, probabilities.T, strict=True):
                columns[f"probability_{name}"] = column.tolist()
        if top_k or len(names) > MOST_COLUMNS:
            order = np.argsort(-probabilities, axis=1, kind="stable")[:, : top_k or 5]
            columns["top_classes"] = names[order].tolist()
            columns["top_probabilities"] = np.take_along_axis(probabilities, order, 1).tolist()
        return columns
