"""Writes report.html: a run's scores, curves and speed, and what its model gets wrong."""

from typing import Any, cast

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor

from ..files import read_json
from ..modules.outputs import Outputs
from ..modules.task import BaseTask
from ..ordinary.datamodule import LoaderData
from ..pipeline import PreparedData
from ..preprocessing.targets import Target
from ..runs import storage
from ..runs.code import code_changes
from ..runs.folder import RunFolder
from ..training.pace import Pace
from . import charts, classes, verdict
from .confusion import confusion
from .decisions import decision_findings
from .examples import show_rows
from .features import importances
from .intervals import bootstrap
from .pages import write_page


def report_run(run: RunFolder, data: PreparedData | LoaderData, module: LightningModule) -> None:
    """Writes the report. `module` must have the best weights, and must have just been tested."""
    scores = run.scores
    pace = run.record.get("pace")
    findings: dict[str, Any] = {}
    if isinstance(module, BaseTask) and isinstance(data, PreparedData) and "test/rows" in scores:
        findings = _findings(module.eval(), data)
        if before := run.record.get("initial_predictions"):
            findings["compared"] = _compared(module, data, before)
    warnings = code_changes(run.record) + read_json(run.path / "data_report.json")["warnings"]
    best_step = storage.load_entry(run.best)["step"]
    baseline_title, baseline = verdict.baselines(scores, findings)
    breakdown = {
        name: {key: np.asarray(value).item() for key, value in own.items()}
        for name, own in findings.get("breakdown", [])[:200]
    }
    run.update(breakdown=breakdown)  # The model card shows it.
    names = [key.partition("/")[2] for key in scores]
    write_page(
        run.path / "report.html",
        title=run.path.absolute().name,
        names=[n for n in dict.fromkeys(names) if not n.startswith(("baseline_", "seasonal_"))],
        titles=run.record["score_titles"],
        baseline_title=baseline_title,
        baseline=baseline,
        next_steps=verdict.next_steps(run, baseline, best_step, findings),
        scores=scores,
        curves=charts.curves(run.history, best_step),
        warnings=warnings,
        pace=pace,
        advice=_advice(pace) if pace else None,
        **findings,
    )


def _findings(task: BaseTask, data: PreparedData) -> dict[str, object]:
    """Returns the parts of the report that come from the test's outputs."""
    outputs, prepared = task.outputs, data.prepared
    examples = outputs["example"]
    target = prepared.encoder.target
    clusters = np.array(outputs.get("cluster") or prepared.clusters[examples])
    loss_terms = np.ones(len(examples))
    if prepared.loss_terms is not None:
        loss_terms = prepared.loss_terms[examples]
    is_classifier = target is not None and _has_logits(outputs, target)

    breakdown = task.breakdown(outputs)
    own_outputs, decision = outputs, getattr(task, "decision", None) if is_classifier else None
    if decision:  # The figures below then follow the task's thresholds.
        outputs = outputs | {
            "logits": torch.from_numpy(decision.margins(outputs["logits"].numpy()))
        }
    if target and is_classifier and not breakdown:
        breakdown = classes.scores_by_class(outputs, target)
    by_first_score = list(breakdown.items())
    if not task.keeps_breakdown_order:
        by_first_score.sort(key=lambda item: next(iter(item[1].values())))
    quick = classes.quick_resampling(outputs, task.scores) if is_classifier else None
    score, resampled = quick or (task.score, own_outputs)
    findings: dict[str, object] = {
        "intervals": bootstrap(score, resampled, task.scores, clusters, loss_terms),
        "breakdown": by_first_score,
    }
    if target and is_classifier and target.kind == "classes":
        truth = outputs["labels"].numpy()
        findings["confusion"] = confusion(truth, outputs["logits"].argmax(1).numpy(), target.names)
        balance = prepared.report["balance"]
        commonest = max(balance, key=lambda name: balance[name]["train"])
        findings["majority"] = commonest, np.mean(truth == target.names.index(commonest))
    if decision:
        logits, labels = own_outputs["logits"].numpy(), outputs["labels"].numpy()
        findings |= decision_findings(decision, logits, labels)
    if target and target.kind == "regression" and isinstance(outputs.get("labels"), Tensor):
        errors = outputs["labels"].double() * target.std  # The labels are standardised.
        findings["mean_errors"] = {
            "mse": errors.square().mean().item(),
            "mae": errors.abs().mean().item(),
        }
    findings["importances"] = importances(task, data)
    if "losses" in outputs:
        findings["cards"] = _cards(task, data, clusters)
    return findings


def _cards(
    task: BaseTask, data: PreparedData, clusters: np.ndarray
) -> dict[str, list[dict[str, object]]]:
    """Returns cards for the rows with the highest losses, and for rows with the median loss."""
    losses = task.outputs["losses"]
    worst_first = np.argsort(-losses.numpy(), kind="stable")
    # Only one row of each cluster is shown, or the worst rows would be near-copies of each other.
    _, first_of_each_cluster = np.unique(clusters[worst_first], return_index=True)
    worst = worst_first[np.sort(first_of_each_cluster)][: task.shown_rows]
    typical = worst_first[len(worst_first) // 2 :][: task.shown_rows // 4 or 1]
    shown = np.append(worst, typical)
    micro_batch_size = data.settings.batch_size // data.batching.micro_batches
    cards = show_rows(task, data.prepared, task.outputs["example"][shown], micro_batch_size)
    for card, loss in zip(cards, losses[shown].tolist(), strict=True):
        card["loss"] = loss
    return {"The worst rows": cards[: len(worst)], "Typical rows": cards[len(worst) :]}


def _compared(task: BaseTask, data: PreparedData, before: list[str]) -> list[dict[str, object]]:
    """Returns cards for the first test rows, with the answers before and after training."""
    cards = show_rows(task, data.prepared, data.prepared.rows("test")[: len(before)], len(before))
    for card, answer in zip(cards, before, strict=True):
        after = cast(dict[str, str], card["prediction"]).get("prediction", "")
        card["prediction"] = {"before training": answer, "after training": after}
    return cards


def _has_logits(outputs: Outputs, target: Target) -> bool:
    """Says whether the outputs have the `logits` and `labels` of a classifier for this target."""
    logits, labels = outputs.get("logits"), outputs.get("labels")
    if not (target.names and isinstance(logits, Tensor) and isinstance(labels, Tensor)):
        return False
    label_shape = logits.shape[:1] if target.kind == "classes" else logits.shape
    return logits.shape[1:] == (target.width,) and labels.shape == label_shape


def _advice(pace: Pace) -> str | None:
    """Suggests how to load data faster, if training waited long for its batches."""
    if pace["waiting"] < 0.15 or pace["seconds"] * pace["waiting"] < 5:
        return None
    if pace["workers"] < pace["cores"] - 1:
        return f"Raise data.num_workers from {pace['workers']}, up to {pace['cores'] - 1}."
    return (
        "Every core is busy. Ask for more cores, put data.cache_dir on a local disk, or lighten "
        "the augmentation. For images, a larger preprocessor.decoded_cache_gb spares the decoding."
    )
