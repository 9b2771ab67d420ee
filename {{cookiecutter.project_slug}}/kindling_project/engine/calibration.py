"""Fits a classifier's probabilities and thresholds on the validation split."""

import math
import re
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from scipy import optimize, special
from torch import Tensor

from .errors import UserError
from .exports.decisions import Decision
from .preprocessing.targets import Target

#: Two classes are imbalanced, and get a tuned threshold, if one has less than this share of rows.
IMBALANCED = 0.2
#: The calibration is fitted on at most this many logits, and thresholds on this many labels.
MOST_LOGITS = 400_000
MOST_LABELS = 1000
#: The classes' biases are fitted only if that raises the log-likelihood by this much.
EVIDENCE = 4.0
#: The precisions and recalls that a threshold is kept for.
LEVELS = np.arange(1, 101) / 100

#: What `fit_calibration` returns, in the types that a checkpoint holds.
Calibration = dict[str, Any]


def fit_calibration(logits: Tensor, labels: Tensor, target: Target) -> Calibration:
    if target.kind == "regression" or not logits.isfinite().all():
        return {}
    drawn = np.random.default_rng(0).permutation(len(logits))[: MOST_LOGITS // target.width + 100]
    sample, truth = logits.numpy()[drawn].astype(float), labels.numpy()[drawn]
    decision = Decision(target.names, target.kind == "multi_label")
    if decision.multi_label:
        decision.scale, decision.bias = _fit_labels(sample, truth)
    else:
        decision.scale, decision.bias = _fit_classes(sample, truth)
    fitted: Calibration = {"scale": decision.scale, "bias": decision.bias}
    if not decision.has_thresholds or target.width > MOST_LABELS:
        return fitted

    probabilities, truth = decision.probabilities(logits.numpy()), labels.numpy()
    is_tuned = True
    if not decision.multi_label:
        fitted["positive"] = positive = int(truth.mean() < 0.6)  # It is the rarer, if one is.
        probabilities, truth = probabilities[:, [positive]], (truth == positive)[:, None]
        is_tuned = 0 < truth.mean() < IMBALANCED
    columns = [_thresholds(*pair) for pair in zip(probabilities.T, truth.T > 0, strict=True)]
    best_f1, for_precision, for_recall = zip(*columns, strict=True)
    return fitted | {
        "thresholds": list(best_f1) if is_tuned else [0.5],
        "precision": torch.tensor(np.array(for_precision)),
        "recall": torch.tensor(np.array(for_recall)),
    }


def _fit_classes(logits: np.ndarray, labels: np.ndarray) -> tuple[float, list[float]]:
    """Fits a temperature, and how far the classes' frequencies must be put back into the logits.

    A balanced sampler or class weights take them out. The priors keep a small split from
    giving extreme values.
    """
    counts = np.bincount(labels, minlength=logits.shape[1]) + 1
    shares, rows = np.log(counts / counts.mean()), np.arange(len(labels))
    if len(counts) == 2:
        shares = np.array([-1.0, 1.0])

    def loss(values: np.ndarray, has_bias: bool) -> tuple[float, np.ndarray]:
        scale, strength = math.exp(values[0]), values[1] * has_bias
        logs = special.log_softmax(scale * logits + strength * shares, 1)
        errors = np.exp(logs)
        errors[rows, labels] -= 1
        gradient = [scale * np.vdot(errors, logits), has_bias * errors.sum(0) @ shares]
        return -logs[rows, labels].sum() + values @ values, np.array(gradient) + 2 * values

    plain, shifted = (
        optimize.minimize(loss, np.zeros(2), (has_bias,), "L-BFGS-B", jac=True)
        for has_bias in (False, True)
    )
    if plain.fun - shifted.fun < EVIDENCE:
        return math.exp(plain.x[0]), [0.0]
    return math.exp(shifted.x[0]), (shifted.x[1] * shares).tolist()


def _fit_labels(logits: np.ndarray, labels: np.ndarray) -> tuple[float, list[float]]:
    """Fits one temperature, and a bias for each label."""

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        scale = math.exp(values[0])
        shifted = scale * logits + values[1:]
        errors = special.expit(shifted) - labels
        total = (np.logaddexp(0, shifted) - labels * shifted).sum()
        gradient = np.append(scale * np.vdot(errors, logits), errors.sum(0))
        return total + values @ values, gradient + 2 * values

    found = optimize.minimize(loss, np.zeros(1 + logits.shape[1]), method="L-BFGS-B", jac=True).x
    return math.exp(found[0]), found[1:].tolist()


def precision_and_recall(
    probabilities: np.ndarray, truth: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns falling thresholds that lie between the rows' probabilities, with both scores."""
    order = np.argsort(-probabilities, kind="stable")
    ranked = np.append(probabilities[order], -1e-9)
    ends = np.flatnonzero(np.diff(ranked) < 0)
    hits = truth[order].cumsum()[ends]
    return (ranked[ends] + ranked[ends + 1]) / 2, hits / (ends + 1), hits / max(truth.sum(), 1e-9)


def _thresholds(
    probabilities: np.ndarray, truth: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """Returns the threshold of the best F1, and one for each of the LEVELS of the two scores."""
    # With few positive rows, the best F1 is mostly luck. The probabilities themselves steady it.
    thresholds, precision, recall = precision_and_recall(probabilities, (truth + probabilities) / 2)
    best = thresholds[np.argmax(precision * recall / (precision + recall + 1e-12))]
    _, precision, recall = precision_and_recall(probabilities, truth)
    ends = np.append(thresholds, np.nan)
    # A threshold reaches a precision if it or any lower one does.
    reachable = np.maximum.accumulate(precision[::-1])[::-1]
    for_precision = ends[np.searchsorted(-reachable, 1e-9 - LEVELS, "right") - 1]
    for_recall = ends[np.searchsorted(recall, LEVELS - 1e-9)]
    return float(best) if truth.any() else 0.5, for_precision, for_recall


def check_threshold(threshold: float | str, target: Target) -> None:
    if threshold == "auto":
        return
    if target.kind == "regression" or (target.kind == "classes" and target.width != 2):
        raise UserError("A threshold needs two classes, or several labels for each row.")
    match = re.fullmatch(r"(?:precision:|recall:)?(\d*\.?\d+(?:e-\d+)?)", str(threshold))
    if not match or not 0 < float(match[1]) <= 1:
        raise UserError(
            f"threshold={threshold} must be auto, a probability, or like precision:0.9 or "
            "recall:0.8."
        )


def decide(target: Target, calibration: Calibration, threshold: float | str = "auto") -> Decision:
    """Returns how a classifier answers. `threshold` may replace the tuned one."""
    known = {key: calibration[key] for key in calibration.keys() - {"precision", "recall"}}
    decision = Decision(target.names, target.kind == "multi_label", **known)
    score, _, level = str(threshold).rpartition(":")
    if score in calibration:
        chosen = calibration[score][:, math.ceil(round(100 * float(level), 6)) - 1]
        # Where no threshold reaches a precision, the label is never given.
        decision.thresholds = chosen.nan_to_num(1.0 if score == "precision" else 0.0).tolist()
    elif threshold != "auto" and not score:
        decision.thresholds = [float(threshold)]
    return decision


def unreachable(calibration: Calibration, threshold: float | str) -> str | None:
    """Says why a wanted precision or recall cannot be had, if it cannot."""
    score, _, level = str(threshold).rpartition(":")
    if score and score not in calibration:
        return f"threshold={threshold} needs a run that was calibrated on validation rows."
    if score and calibration[score][:, math.ceil(round(100 * float(level), 6)) - 1].isnan().all():
        return f"No threshold has a {score} of {level} on the validation rows. Ask for less."
    return None


def answers(decision: Decision, logits: Tensor, top_k: int | None) -> dict[str, Any]:
    """Returns the columns of predict.py. Empty lists of labels need their type stated."""
    columns = decision.answers(logits.cpu().numpy(), top_k)
    if decision.multi_label:
        columns["prediction"] = pa.array(columns["prediction"], pa.list_(pa.string()))
        columns["score"] = pa.array(columns["score"], pa.list_(pa.float32()))
    return columns
