"""report.html: a run's scores, curves and speed, and what its model gets wrong."""

from typing import Any

import numpy as np
from lightning import LightningModule
from torch import Tensor

from ..modules.outputs import Outputs
from ..modules.task import BaseTask
from ..pipeline import PreparedData
from ..preprocessing.targets import Target
from ..runs.folder import RunFolder
from ..training.pace import Pace
from . import charts, classes
from .confusion import confusion
from .examples import show_rows
from .intervals import bootstrap
from .pages import write_page


def report_run(run: RunFolder, data: PreparedData, module: LightningModule) -> None:
    """`module` has the best weights, and has just been tested."""
    scores, pace = run.scores, run.record.get("pace")
    tested = isinstance(module, BaseTask) and "test/rows" in scores
    write_page(
        run.path / "report.html",
        title=run.path.absolute().name,
        names=dict.fromkeys(key.partition("/")[2] for key in scores),
        scores=scores,
        curves=charts.curves(run.history),
        warnings=data.prepared.report["warnings"],
        pace=pace,
        advice=pace and _advice(pace),
        **_findings(module.eval(), data) if tested else {},
    )


def _findings(task: Any, data: PreparedData) -> dict[str, Any]:
    outputs, prepared = task.outputs, data.prepared
    examples, target = outputs["example"], prepared.encoder.target
    clusters = np.array(outputs.get("cluster") or prepared.clusters[examples])
    loss_terms = (
        np.ones(len(examples)) if prepared.loss_terms is None else prepared.loss_terms[examples]
    )
    is_classifier = target is not None and _has_logits(outputs, target)
    scores_in_detail = task.breakdown(outputs)
    if target and is_classifier and not scores_in_detail:
        scores_in_detail = classes.scores_by_class(outputs, target)
    breakdown = sorted(scores_in_detail.items(), key=lambda item: next(iter(item[1].values())))
    quick = is_classifier and classes.quick_resampling(outputs, task.scores)
    score, resampled = quick or (task.score, outputs)
    found = {
        "intervals": bootstrap(score, resampled, task.scores, clusters, loss_terms),
        "breakdown": breakdown,
    }
    if target and is_classifier and target.kind == "classes":
        truth = outputs["labels"].numpy()
        found["confusion"] = confusion(truth, outputs["logits"].argmax(1).numpy(), target.names)
        balance = prepared.report["balance"]
        commonest = max(balance, key=lambda name: balance[name]["train"])
        found["majority"] = commonest, np.mean(truth == target.names.index(commonest))
    if "losses" in outputs:
        order = np.argsort(-outputs["losses"].numpy(), kind="stable")
        # One row of each cluster, or the worst would be near-copies of each other.
        worst = order[np.sort(np.unique(clusters[order], return_index=True)[1])][: task.shown_rows]
        typical = order[len(order) // 2 :][: task.shown_rows // 4 or 1]
        shown = np.append(worst, typical)
        size = data.settings.batch_size // data.batching.micro_batches
        cards = show_rows(task, prepared, examples[shown], size)
        for card, loss in zip(cards, outputs["losses"][shown].tolist(), strict=True):
            card["loss"] = loss
        found["cards"] = {
            "The worst rows": cards[: len(worst)],
            "Typical rows": cards[len(worst) :],
        }
    return found


def _has_logits(outputs: Outputs, target: Target) -> bool:
    """Says whether the outputs have the `logits` and `labels` of a classifier for this target."""
    logits, labels = outputs.get("logits"), outputs.get("labels")
    if not (target.names and isinstance(logits, Tensor) and isinstance(labels, Tensor)):
        return False
    label_shape = logits.shape[:1] if target.kind == "classes" else logits.shape
    return logits.shape[1:] == (target.width,) and labels.shape == label_shape


def _advice(pace: Pace) -> str | None:
    if pace["waiting"] < 0.15 or pace["seconds"] * pace["waiting"] < 5:
        return None
    if pace["workers"] < pace["cores"] - 1:
        return f"Raise data.num_workers from {pace['workers']}, up to {pace['cores'] - 1}."
    return (
        "Every core is busy. Ask for more cores, put data.cache_dir on a local disk, or lighten "
        "the augmentation. For images, a larger preprocessor.decoded_cache_gb spares the decoding."
    )
