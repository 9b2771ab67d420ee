"""Loss, metrics and predictions for any task with a Target: classes, several labels or a number."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from scipy.special import expit
from torch import Tensor, nn
from torchmetrics import functional as metrics

from ..engine.errors import UserError
from ..engine.modules.blocks import biased_head
from ..engine.preprocessing.targets import Target
from .base import Outputs, Task
from .metrics import hit_rates

LOSSES = {
    "classes": nn.CrossEntropyLoss,
    "multi_label": nn.BCEWithLogitsLoss,
    "regression": nn.MSELoss,
}
SUITS = {nn.L1Loss: "regression", nn.HuberLoss: "regression"} | {v: k for k, v in LOSSES.items()}
#: How many probabilities are held at once for the AUROC.
BLOCK = 1 << 20
MANY_CLASSES = 200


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
        if self.target.kind == "multi_label" and not self.training:
            outputs["labels"] = labels.to(torch.uint8)  # a split's labels are all kept
        if losses.ndim and not self.training:
            outputs["losses"] = losses.reshape(len(labels), -1).mean(1)
        return outputs

    def score(self, outputs: Outputs) -> dict[str, Any]:
        logits = outputs["logits"]
        labels = outputs["labels"]
        target = self.target
        if target.kind == "regression":
            values, truth = logits.double() * target.std, labels.double() * target.std
            scores = {
                "mse": metrics.mean_squared_error(values, truth),
                "mae": metrics.mean_absolute_error(values, truth),
            }
            return scores | ({"r2": metrics.r2_score(values, truth)} if len(truth) > 1 else {})
        areas = [placed.mean() for _, placed in _placements(logits, labels)]
        scores = self._hit_scores(self._choose(logits), labels)
        return scores | ({"auroc": np.mean(areas)} if areas else {})

    def _choose(self, logits: Tensor) -> Tensor:
        return logits.argmax(1) if self.target.kind == "classes" else logits > 0

    def _hit_scores(self, chosen: Tensor, labels: Tensor) -> dict[str, Any]:
        right, hits, predicted, present = self._counts(chosen, labels)
        mentions = (predicted + present).double()  # a class without any has no F1
        f1 = (2 * hits / mentions)[mentions > 0].mean().nan_to_num()
        return {"accuracy": right.double().mean(), "f1": f1}

    def _counts(self, chosen: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """Which rows are right; and for each class its hits, predictions and true rows."""
        if self.target.kind == "classes":
            right = chosen == labels
            each = labels[right], chosen, labels
            return right, *(classes.bincount(minlength=self.target.width) for classes in each)
        truth = labels.bool()
        # NumPy sums truth values as they are, where torch would first copy them as int64.
        counts = [marks.numpy().sum(0) for marks in (chosen & truth, chosen, truth)]
        return (chosen == truth).all(1), *map(torch.from_numpy, counts)

    def for_intervals(self, outputs: Outputs) -> tuple[Callable[[Outputs], Any], Outputs]:
        """With many classes, each row's share in the scores is worked out once.

        A class's AUROC then varies only with its own rows, which are far fewer than its negatives.
        """
        many_classes = self.target.kind == "classes" and self.target.width > MANY_CLASSES
        if not many_classes or type(self).score is not Supervised.score:
            return self.score, outputs
        logits, labels = outputs["logits"], outputs["labels"]
        placements = np.zeros(len(labels))
        for rows, placed in _placements(logits, labels):
            placements[rows] = placed

        def score(drawn: Outputs) -> dict[str, Any]:
            classes = drawn["labels"].numpy()
            sums, counts = np.bincount(classes, drawn["placements"]), np.bincount(classes)
            auroc = (sums[counts > 0] / counts[counts > 0]).mean()
            return self._hit_scores(drawn["chosen"], drawn["labels"]) | {"auroc": auroc}

        light = {name: values for name, values in outputs.items() if name != "logits"}
        return score, light | {"chosen": self._choose(logits), "placements": placements}

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        if self.target.kind == "regression":
            return {}
        chosen = self._choose(outputs["logits"])
        counts = torch.stack(self._counts(chosen, outputs["labels"])[1:], 1).tolist()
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
        probabilities = logits.sigmoid().tolist()
        chosen = [
            [index for index, probability in enumerate(row) if probability > 0.5]
            for row in probabilities
        ]
        return {
            "prediction": pa.array(
                [[target.names[i] for i in row] for row in chosen], pa.list_(pa.string())
            ),
            "score": pa.array(
                [[all_[i] for i in row] for all_, row in zip(probabilities, chosen, strict=True)],
                pa.list_(pa.float32()),
            ),
        }


def _placements(logits: Tensor, labels: Tensor) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each class, its rows and the share of the other rows that each of them outranks.

    Their mean is the class's AUROC. A class with no rows, or with all rows, has none. Only a block
    of the probabilities is held at a time.
    """
    values, (rows, classes) = logits.numpy(), logits.shape
    if labels.ndim == 1:
        row_blocks = np.array_split(values, 1 + values.size // BLOCK)
        totals = np.concatenate([_log_total(block.astype(float)) for block in row_blocks])
    size = max(1, BLOCK // rows)
    for first in range(0, classes, size):
        block = values[:, first : first + size].T.astype(float, order="C")
        probabilities = np.exp(block - totals) if labels.ndim == 1 else expit(block)
        for index, own in enumerate(probabilities, first):
            positive = (labels == index if labels.ndim == 1 else labels[:, index] > 0).numpy()
            if 0 < positive.sum() < rows:
                negatives, positives = np.sort(own[~positive]), own[positive]
                below = np.searchsorted(negatives, positives, "left")
                not_above = np.searchsorted(negatives, positives, "right")
                yield np.flatnonzero(positive), (below + not_above) / (2 * len(negatives))


def _log_total(logits: np.ndarray) -> np.ndarray:
    """The logarithm of each row's softmax denominator. SciPy's takes several times as long."""
    highest = logits.max(1)
    return highest + np.log(np.exp(logits - highest[:, None]).sum(1))
