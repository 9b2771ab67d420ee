"""Helpers for tasks whose rows have a class, several labels or a number."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn

from .calibration import answers, check_threshold, decide, fit_calibration
from .errors import UserError
from .exports.decisions import Decision
from .modules.blocks import biased_head
from .preprocessing.targets import Target

__all__ = [
    "MANY_CLASSES",
    "Decision",
    "answers",
    "check_loss",
    "check_threshold",
    "decide",
    "fit_calibration",
    "initialise_head",
    "scores_of_many_classes",
]

#: Above this, torchmetrics needs too much memory, since it builds a whole confusion matrix.
MANY_CLASSES = 200
#: The number of probabilities that are held at once for the AUROC.
BLOCK = 1 << 20
#: The kind of target that each of torch's losses suits.
SUITED_KINDS: dict[type, str] = {
    nn.CrossEntropyLoss: "classes",
    nn.BCEWithLogitsLoss: "multi_label",
    nn.MSELoss: "regression",
    nn.L1Loss: "regression",
    nn.HuberLoss: "regression",
}


def check_loss(loss: object, target: Target) -> None:
    """Refuses a loss from the config that does not suit the target."""
    if SUITED_KINDS.get(type(loss), target.kind) != target.kind:
        raise UserError(
            f"The loss {type(loss).__name__} does not suit a target of kind {target.kind}. "
            "Choose another loss, or set data.target."
        )
    weight = getattr(loss, "weight", None)
    if weight is not None and len(weight) != target.width:
        raise UserError(f"loss.weight needs a number for each of {target.names}.")


def initialise_head(model: nn.Module, target: Target) -> None:
    """Starts the head of a multi-label model at each label's frequency.

    Most labels are absent from most rows. A head that must first learn this drags all features in
    one direction, and takes hundreds of steps to recover.
    """
    head = biased_head(model)
    if head and len(target.shares) == head.out_features:
        head.bias.data.copy_(torch.tensor(target.shares).logit())


def scores_of_many_classes(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """Returns torchmetrics' accuracy, macro F1 and macro AUROC, in little more than the logits'
    memory. `labels` is [rows] for classes, and [rows, classes] for several labels.
    """
    scores = accuracy_and_f1(choose(logits, labels), labels, logits.shape[1])
    areas = [ranks.mean() for _, ranks in positive_ranks(logits, labels)]
    if areas:
        scores["auroc"] = float(np.mean(areas))
    return scores


def choose(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns the model's answers, in the shape of `labels`."""
    return logits.argmax(1) if labels.ndim == 1 else logits > 0


def accuracy_and_f1(chosen: Tensor, labels: Tensor, classes: int) -> dict[str, float]:
    hits, predicted, present = count_by_class(chosen, labels, classes)
    correct = chosen == labels if labels.ndim == 1 else (chosen == labels.bool()).all(1)
    mentions = predicted + present  # A class that is never true or predicted has no F1.
    f1 = 2 * hits[mentions > 0] / mentions[mentions > 0]
    return {"accuracy": float(correct.double().mean()), "f1": float(f1.sum() / max(1, len(f1)))}


def count_by_class(chosen: Tensor, labels: Tensor, classes: int) -> list[np.ndarray]:
    """Returns each class's number of correct predictions, of predictions, and of true rows."""
    if labels.ndim == 1:
        groups = labels[chosen == labels], chosen, labels
        return [np.bincount(group.numpy(), minlength=classes) for group in groups]
    truth = labels.bool()
    # NumPy sums booleans as they are, where torch would first copy them as int64.
    return [group.numpy().sum(0) for group in (chosen & truth, chosen, truth)]


def hit_rates(hits: int, predicted: int, present: int) -> dict[str, float]:
    return {
        "f1": 2 * hits / max(1, predicted + present),
        "precision": hits / max(1, predicted),
        "recall": hits / max(1, present),
        "count": present,
    }


def positive_ranks(logits: Tensor, labels: Tensor) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each class's rows, with the fraction of the other rows that each of them outranks.

    The mean of those fractions is the class's AUROC. A class with no rows or all rows has none.
    """
    values = logits.numpy()
    rows, classes = values.shape
    if labels.ndim == 1:
        row_blocks = np.array_split(values, 1 + values.size // BLOCK)
        totals = np.concatenate([_logsumexp(block.astype(float)) for block in row_blocks])
    size = max(1, BLOCK // rows)
    for first in range(0, classes, size):
        block = values[:, first : first + size].T.astype(float, order="C")
        probabilities = np.exp(block - totals) if labels.ndim == 1 else expit(block)
        for index, own in enumerate(probabilities, first):
            positive = (labels == index if labels.ndim == 1 else labels[:, index] > 0).numpy()
            if 0 < positive.sum() < rows:
                negatives = np.sort(own[~positive])
                below = np.searchsorted(negatives, own[positive], "left")
                not_above = np.searchsorted(negatives, own[positive], "right")
                yield np.flatnonzero(positive), (below + not_above) / (2 * len(negatives))


def _logsumexp(logits: np.ndarray) -> np.ndarray:
    """Works along each row. SciPy's own function takes several times as long."""
    highest = logits.max(1)
    return highest + np.log(np.exp(logits - highest[:, None]).sum(1))
