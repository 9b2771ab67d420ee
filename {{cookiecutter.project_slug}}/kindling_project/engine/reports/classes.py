"""Computes the extra scores that a classifier's report shows, from its `logits` and `labels`."""

import math
from collections.abc import Callable

import numpy as np

from .. import classification
from ..modules.outputs import Outputs
from ..preprocessing.targets import Target

Score = Callable[[Outputs], dict[str, float]]


def scores_by_class(outputs: Outputs, target: Target) -> dict[str, dict[str, float]]:
    labels = outputs["labels"]
    chosen = classification.choose(outputs["logits"], labels)
    counts = np.stack(classification.count_by_class(chosen, labels, target.width), 1).tolist()
    pairs = zip(target.names, counts, strict=True)
    return {name: classification.hit_rates(*tally) for name, tally in pairs if any(tally)}


def quick_resampling(outputs: Outputs, scores: dict[str, float]) -> tuple[Score, Outputs] | None:
    """Returns a function and outputs with which the usual scores can be resampled many times.

    It returns None if the task has other scores, so that its own `score` must be called.
    """
    logits, labels = outputs["logits"], outputs["labels"]
    classes = logits.shape[1]
    chosen = classification.choose(logits, labels)
    usual = classification.accuracy_and_f1(chosen, labels, classes)
    if scores.keys() - {"rows", "loss", "auroc"} != usual.keys():
        return None
    if not all(math.isclose(scores[name], usual[name], abs_tol=1e-5) for name in usual):
        return None
    if classes <= classification.MANY_CLASSES or labels.ndim > 1:
        return _score_logits, outputs

    # Each row's part in the AUROC is worked out once. A class's AUROC then varies only with its
    # own rows, which are far fewer than the others.
    ranks = np.zeros(len(labels))
    for rows, class_ranks in classification.positive_ranks(logits, labels):
        ranks[rows] = class_ranks

    def score_ranks(drawn: Outputs) -> dict[str, float]:
        drawn_labels = drawn["labels"].numpy()
        sums = np.bincount(drawn_labels, drawn["ranks"])
        counts = np.bincount(drawn_labels)
        auroc = (sums[counts > 0] / counts[counts > 0]).mean()
        draw_scores = classification.accuracy_and_f1(drawn["chosen"], drawn["labels"], classes)
        return draw_scores | {"auroc": auroc}

    without_logits = {name: values for name, values in outputs.items() if name != "logits"}
    return score_ranks, without_logits | {"chosen": chosen, "ranks": ranks}


def _score_logits(drawn: Outputs) -> dict[str, float]:
    return classification.scores_of_many_classes(drawn["logits"], drawn["labels"])
