"""Loss, metrics and predictions for any task with a Target: classes, several labels or a number."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torchmetrics import functional as metrics

from ..data.targets import Target
from ..errors import UserError
from ..models.blocks import biased_head
from .base import Outputs, Task
from .metrics import hit_rates

LOSSES = {
    "classes": nn.CrossEntropyLoss,
    "multi_label": nn.BCEWithLogitsLoss,
    "regression": nn.MSELoss,
}
SUITS = {nn.L1Loss: "regression", nn.HuberLoss: "regression"} | {v: k for k, v in LOSSES.items()}


class Supervised(Task):
    """A subclass builds the model, and maps a batch to logits [rows, target.width] in `forward`."""

    def __init__(self, label_smoothing: float = 0.0, **task: Any) -> None:
        """`label_smoothing` applies in training, to classes, where the config names no loss."""
        super().__init__(**task)
        self.label_smoothing = label_smoothing if self.loss is None else 0.0
        # Of several labels, most are absent. A head that must first learn this drags all features
        # the same way, and takes hundreds of steps to recover.
        head = biased_head(self.model)
        if head and len(self.target.shares) == head.out_features:
            head.bias.data.copy_(torch.tensor(self.target.shares).logit())

    @cached_property
    def target(self) -> Target:
        return Target(**self.stats["target"])

    def setup(self, stage: str) -> None:
        kind = self.target.kind
        self.monitor = {"classes": "accuracy", "multi_label": "f1", "regression": "mse"}[kind]
        self.loss = self.loss or LOSSES[kind]()
        if SUITS.get(type(self.loss), kind) != kind:
            raise UserError(
                f"The loss {type(self.loss).__name__} does not suit a target of kind {kind}. "
                "Choose another loss, or set data.target."
            )
        weight = getattr(self.loss, "weight", None)
        if weight is not None and len(weight) != self.target.width:
            raise UserError(f"loss.weight needs a number for each of {self.target.names}.")
        # With class weights, torch's own mean divides by a sum that differs between processes.
        self.loss.reduction = "none"  # type: ignore[union-attr]

    def logits(self, batch: Any) -> Tensor:
        logits = self(batch).float()
        return logits[:, 0] if self.target.kind == "regression" else logits

    def step(self, batch: Any) -> Outputs:
        assert self.loss is not None
        logits, labels = self.logits(batch), batch["label"]
        if self.training and self.label_smoothing and self.target.kind == "classes":
            losses = nn.functional.cross_entropy(
                logits, labels, label_smoothing=self.label_smoothing
            )
        else:
            losses = self.loss(logits, labels)
        outputs = {"loss": losses.mean(), "logits": logits, "labels": labels}
        if losses.ndim and not self.training:
            outputs["losses"] = losses.reshape(len(labels), -1).mean(1)
        return outputs

    def score(self, outputs: Outputs) -> dict[str, Any]:
        logits = outputs["logits"].double()
        labels = outputs["labels"]
        target = self.target
        if target.kind == "regression":
            values, truth = logits * target.std, labels.double() * target.std
            scores = {
                "mse": metrics.mean_squared_error(values, truth),
                "mae": metrics.mean_absolute_error(values, truth),
            }
            return scores | ({"r2": metrics.r2_score(values, truth)} if len(truth) > 1 else {})
        right, hits, predicted, present = self._counts(outputs)
        # A class that neither occurs nor is predicted has no F1, and one-sided classes no AUROC.
        mentions = (predicted + present).double()
        f1 = (2 * hits / mentions)[mentions > 0].mean().nan_to_num()
        chances = (logits.softmax(1) if labels.ndim == 1 else logits.sigmoid()).T.numpy()
        areas = [
            _auroc(chances[c], (labels == c if labels.ndim == 1 else labels[:, c] > 0).numpy())
            for c in ((present > 0) & (present < len(labels))).nonzero()[:, 0].tolist()
        ]
        scores = {"accuracy": right.double().mean(), "f1": f1}
        return scores | ({"auroc": np.mean(areas)} if areas else {})

    def _counts(self, outputs: Outputs) -> tuple[Tensor, ...]:
        """Which rows are right; and for each class its hits, predictions and true rows."""
        logits, labels = outputs["logits"], outputs["labels"]
        if self.target.kind == "classes":
            right = (chosen := logits.argmax(1)) == labels
            each = labels[right], chosen, labels
            return right, *(classes.bincount(minlength=self.target.width) for classes in each)
        chosen, truth = logits > 0, labels.bool()
        return (chosen == truth).all(1), *(
            marks.sum(0) for marks in (chosen & truth, chosen, truth)
        )

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        if self.target.kind == "regression":
            return {}
        counts = torch.stack(self._counts(outputs)[1:], 1).tolist()
        pairs = zip(self.target.names, counts, strict=True)
        return {name: hit_rates(*own) for name, own in pairs if any(own)}

    def predict(self, batch: Any) -> Outputs:
        logits, target = self.logits(batch), self.target
        if target.kind == "regression":
            return {"prediction": logits.cpu().double() * target.std + target.mean}
        if target.kind == "classes":
            scores, indices = logits.softmax(1).max(1)
            return {
                "prediction": [target.names[index] for index in indices.tolist()],
                "score": scores,
            }
        chances = logits.sigmoid().tolist()
        chosen = [[index for index, chance in enumerate(row) if chance > 0.5] for row in chances]
        return {
            "prediction": pa.array(
                [[target.names[i] for i in row] for row in chosen], pa.list_(pa.string())
            ),
            "score": pa.array(
                [[all_[i] for i in row] for all_, row in zip(chances, chosen, strict=True)],
                pa.list_(pa.float32()),
            ),
        }


def _auroc(chances: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive outranks a negative. The report's intervals call it very often."""
    negatives, positives = np.sort(chances[~positive]), chances[positive]
    below = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return below / (2 * len(positives) * len(negatives))
