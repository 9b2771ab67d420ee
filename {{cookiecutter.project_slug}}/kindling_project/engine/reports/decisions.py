"""Shows what a classifier's thresholds give, and how true its probabilities are."""

import numpy as np

from ..calibration import precision_and_recall
from ..exports.decisions import Decision
from .charts import line_chart

THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
MOST_VALUES = 2_000_000


def decision_findings(
    decision: Decision, logits: np.ndarray, labels: np.ndarray
) -> dict[str, object]:
    """Takes the test split. Several labels are pooled, as if each were a row of its own."""
    rows = np.random.default_rng(0).permutation(len(logits))[: MOST_VALUES // logits.shape[1] + 100]
    probabilities, labels = decision.probabilities(logits[rows]), labels[rows]
    if decision.multi_label:
        shown, truth, subject = probabilities.ravel(), labels.ravel() > 0, "all labels"
    elif decision.has_thresholds:
        shown, truth = probabilities[:, decision.positive], labels == decision.positive
        subject = f"\u201c{decision.names[decision.positive]}\u201d"
    else:
        shown, truth = probabilities.max(1), probabilities.argmax(1) == labels
        subject = "the likeliest class"
    # The bins hold equally many rows.
    bins = np.array_split(np.argsort(shown), max(1, min(15, len(shown) // 20)))
    points = [(float(shown[own].mean()), float(truth[own].mean())) for own in bins]
    lines = {"test": points, "ideal": [(0.0, 0.0), (1.0, 1.0)]}
    findings: dict[str, object] = {
        "subject": subject,
        "calibration": line_chart("How often it is true", lines, "probability", unit_square=True),
        "calibration_error": float(np.mean([abs(said - true) for said, true in points])),
    }
    if not decision.has_thresholds or not truth.any():
        return findings
    _, precision, recall = precision_and_recall(shown, truth)
    curve = {"test": list(zip(recall.tolist(), precision.tolist(), strict=True))}
    in_use = decision.thresholds[0] if len(decision.thresholds) == 1 else None
    table = []
    for threshold in sorted({*THRESHOLDS, in_use or 0.5}):
        given = shown > threshold
        hits = (given & truth).sum()
        scores = given.mean(), hits / max(1, given.sum()), hits / truth.sum()
        table.append((threshold, threshold == in_use, *map(float, scores)))
    return findings | {
        "precision_recall": line_chart("Precision", curve, "recall", unit_square=True),
        "thresholds": table,
    }
