"""The loss, metrics and predictions of tasks whose rows have a class, several labels or a number.

`self.target.kind` says which of those it is: "classes", "multi_label" or "regression".
"""

from functools import cached_property
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import functional as metrics

from ..engine import Columns, Outputs, Target, classification
from .base import Task


class Supervised(Task):
    """A subclass builds the model, and its `forward` gives logits of shape [rows, target.width].

    With `calibrated`, the probabilities and thresholds are fitted on the validation split.
    """

    score_titles = (("f1", "macro F1"),)

    def __init__(
        self,
        label_smoothing: float = 0.0,
        calibrated: bool = False,
        threshold: float | str = "auto",
        top_k: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        classification.check_threshold(threshold, self.target)
        self.calibrated, self.threshold, self.top_k = calibrated, threshold, top_k
        self.label_smoothing = label_smoothing
        self.scores_in_float32 = self.target.kind == "regression"
        classification.initialise_head(self.model, self.target)
        if isinstance(self.loss, nn.Module):
            classification.check_loss(self.loss, self.target)
            # With class weights, torch's mean would divide by a sum that differs between devices.
            self.loss.reduction = "none"  # type: ignore[assignment]

    @cached_property
    def target(self) -> Target:
        return Target(**self.stats["target"])

    @property
    def decision(self) -> classification.Decision:
        return classification.decide(self.target, self.calibration, self.threshold)

    def calibrate(self, outputs: Outputs) -> dict[str, object]:
        if not self.calibrated:
            return {}
        return classification.fit_calibration(outputs["logits"], outputs["labels"], self.target)

    def logits(self, batch: Columns) -> Tensor:
        logits = self(batch).float()
        return logits[..., 0] if self.target.kind == "regression" else logits

    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns a loss for each row. A `loss` in the config takes the place of the usual ones.

        That loss is called as loss(logits, labels), and may return a loss for each row or a mean.
        """
        if self.loss is not None:
            return self.loss(logits, labels)
        if self.target.kind == "regression":
            return functional.mse_loss(logits, labels, reduction="none")
        if self.target.kind == "multi_label":
            return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        smoothing = self.label_smoothing if self.training else 0.0
        return functional.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")

    def step(self, batch: Columns) -> Outputs:
        logits, labels = self.logits(batch), batch["label"]
        mixed_labels = batch.get("soft_label")  # MixUp and CutMix add these in training.
        losses = self.compute_losses(logits, labels if mixed_labels is None else mixed_labels)
        outputs = {"loss": losses.mean(), "logits": logits, "labels": labels}
        if not self.training:  # The report shows the rows with the worst losses.
            if losses.ndim == 0:
                losses = torch.stack(
                    list(map(self.compute_losses, logits[:, None], labels[:, None]))
                )
            outputs["losses"] = losses.reshape(len(labels), -1).mean(1)
        if not self.training and self.target.kind == "multi_label":
            outputs["labels"] = labels.to(torch.uint8)
        return outputs

    def score(self, outputs: Outputs) -> dict[str, SupportsFloat]:
        """Gets a whole split at once, so its metrics are the same on any number of devices.

        Add a metric to the function below that fits your labels, such as `class_scores`.
        """
        logits, labels = outputs["logits"], outputs["labels"]
        if self.target.kind == "regression":
            # The model learns standardised numbers, and these scores are in the label's units.
            std = self.target.std
            return regression_scores(logits.double() * std, labels.double() * std)
        logits = torch.from_numpy(self.decision.margins(logits.numpy()))  # It applies thresholds.
        if self.target.width > classification.MANY_CLASSES:  # Above 200, torchmetrics is too slow.
            return {**classification.scores_of_many_classes(logits, labels)}
        if self.target.kind == "multi_label":
            return multi_label_scores(logits.double().sigmoid(), labels.long())
        return class_scores(logits.double().softmax(1), labels)

    def predict(self, batch: Columns) -> Outputs:
        logits = self.logits(batch)
        if self.target.kind == "regression":
            return {"prediction": logits.cpu().double() * self.target.std + self.target.mean}
        return classification.answers(self.decision, logits, self.top_k)


def class_scores(probabilities: Tensor, labels: Tensor) -> dict[str, SupportsFloat]:
    classes, chosen = probabilities.shape[1], probabilities.argmax(1)
    return {
        "accuracy": metrics.accuracy(chosen, labels, "multiclass", num_classes=classes),
        "f1": metrics.f1_score(chosen, labels, "multiclass", num_classes=classes, average="macro"),
        **macro_auroc(probabilities, labels[:, None] == torch.arange(classes)),
    }


def multi_label_scores(probabilities: Tensor, labels: Tensor) -> dict[str, SupportsFloat]:
    count, chosen = probabilities.shape[1], (probabilities > 0.5).long()
    f1 = metrics.f1_score(chosen, labels, "multilabel", num_labels=count, average="none")
    occurs = (chosen + labels).any(0)  # A label that is never true or predicted has no F1.
    return {
        "accuracy": metrics.exact_match(chosen, labels, "multilabel", num_labels=count),
        "f1": f1[occurs].mean().nan_to_num(),
        **macro_auroc(probabilities, labels.bool()),
    }


def macro_auroc(probabilities: Tensor, truth: Tensor) -> dict[str, SupportsFloat]:
    """Leaves out the classes that no row or every row has, which torchmetrics would count as 0."""
    areas = [
        metrics.classification.binary_auroc(own, true.long(), validate_args=False)
        for own, true in zip(probabilities.T, truth.T, strict=True)
        if true.any() and not true.all()
    ]
    return {"auroc": torch.stack(areas).mean()} if areas else {}


def regression_scores(values: Tensor, truth: Tensor) -> dict[str, SupportsFloat]:
    scores: dict[str, SupportsFloat] = {
        "mse": metrics.mean_squared_error(values, truth),
        "mae": metrics.mean_absolute_error(values, truth),
    }
    if len(truth) > 1:
        scores["r2"] = metrics.r2_score(values, truth)
    return scores
