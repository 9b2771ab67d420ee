"""Scores that several tasks have."""

import math


def hit_rates(hits: int, predicted: int, present: int) -> dict[str, float]:
    return {
        "f1": 2 * hits / max(1, predicted + present),
        "precision": hits / max(1, predicted),
        "recall": hits / max(1, present),
        "count": present,
    }


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # past which a float overflows
