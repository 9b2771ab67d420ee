"""Says on the report's first screen how a run compares with a baseline, and what to do next."""

from typing import Any

import numpy as np

from ..runs.folder import RunFolder


def baselines(scores: dict[str, float], findings: dict[str, Any]) -> tuple[str, dict[str, float]]:
    """Returns what the baseline is, and its test scores."""
    if "majority" in findings:
        name, accuracy = findings["majority"]
        return f"always \u201c{name}\u201d", {"accuracy": accuracy, "auroc": 0.5}
    if "mean_errors" in findings:
        return "always the mean", findings["mean_errors"]
    for prefix, title in (
        ("initial/", "before training"),
        ("test/seasonal_", "one season ago"),
        ("test/baseline_", "the last value"),
    ):
        if own := {k.removeprefix(prefix): v for k, v in scores.items() if k.startswith(prefix)}:
            return title, own
    return "", {}


def next_steps(
    run: RunFolder, baseline: dict[str, float], best_step: int, findings: dict[str, Any]
) -> list[str]:
    scores, steps = run.scores, []
    higher = [name for name in ("auroc", "ndcg", "r2") if name in baseline]
    lower = [name for name in ("mae", "wer") if name in baseline]
    gains = [scores.get(f"test/{name}", np.inf) - baseline[name] for name in higher]
    gains += [baseline[name] - scores.get(f"test/{name}", -np.inf) for name in lower]
    if gains and max(gains) <= 0:
        steps.append(
            "Do not use this model: it is no better than the baseline. Check the data report."
        )
    validated = [row["step"] for row in run.history if any("validation/" in key for key in row)]
    if len(validated) > 2 and best_step >= max(validated):
        steps.append(
            "The last validation was the best, so longer training may help. Raise "
            "trainer.max_epochs, and add extend=true."
        )
    elif len(validated) > 4 and best_step <= validated[0]:
        steps.append("The first validation was the best. Try a lower optimizer.lr, or more data.")
    weak = [name for name, own in findings.get("breakdown", []) if own.get("recall", 1) < 0.5]
    if weak:
        remedy = "Add rows of them, and check their labels."
        if findings.get("thresholds"):
            remedy = "A lower threshold finds more: see the table below."
        shown = ", ".join(map(str, weak[:5])) + (" and more" if weak[5:] else "")
        steps.append(f"It misses over half of these: {shown}. {remedy}")
    if 0 < scores.get("test/rows", 0) < 200:
        steps.append("So few test rows give uncertain scores. Add rows, or set data.split.folds=5.")
    return [*steps, "Look at the worst rows below, and then use predict.py, serve.py or export.py."]
