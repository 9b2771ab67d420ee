"""report.html: a run's scores, curves and speed, and what its model gets wrong."""

from typing import Any

import numpy as np
from lightning import LightningModule

from ...tasks.base import Task
from ..batches.datamodule import DataModule
from ..runs.folder import RunFolder
from . import charts
from .examples import show_rows
from .intervals import bootstrap
from .pages import write_page


def report_run(run: RunFolder, data: DataModule, module: LightningModule) -> None:
    """`module` has the best weights, and has just been tested."""
    scores, pace = run.scores, run.record.get("pace")
    tested = isinstance(module, Task) and "test/rows" in scores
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


def _findings(task: Any, data: DataModule) -> dict[str, Any]:
    outputs, prepared = task.outputs, data.prepared
    examples, target = outputs["example"], prepared.encoder.target
    clusters = np.array(outputs.get("cluster") or prepared.clusters[examples])
    loss_terms = (
        np.ones(len(examples)) if prepared.loss_terms is None else prepared.loss_terms[examples]
    )
    breakdown = sorted(
        task.breakdown(outputs).items(), key=lambda item: next(iter(item[1].values()))
    )
    score, resampled = task.for_intervals(outputs)
    found = {
        "intervals": bootstrap(score, resampled, task.scores, clusters, loss_terms),
        "breakdown": breakdown,
    }
    if target and target.kind == "classes" and "logits" in outputs:
        truth = outputs["labels"].numpy()
        found["confusion"] = charts.confusion(
            truth, outputs["logits"].argmax(1).numpy(), target.names
        )
        balance = prepared.report["balance"]
        commonest = max(balance, key=lambda name: balance[name]["train"])
        found["majority"] = commonest, np.mean(truth == target.names.index(commonest))
    if "losses" in outputs:
        order = np.argsort(-outputs["losses"].numpy(), kind="stable")
        # One row of each cluster, or the worst would be near-copies of each other.
        worst = order[np.sort(np.unique(clusters[order], return_index=True)[1])][: task.shown_rows]
        typical = order[len(order) // 2 :][: task.shown_rows // 4 or 1]
        shown = np.append(worst, typical)
        size = data.settings.batch_size // data.micro_batches
        cards = show_rows(task, prepared, examples[shown], size)
        for card, loss in zip(cards, outputs["losses"][shown].tolist(), strict=True):
            card["loss"] = loss
        found["cards"] = {
            "The worst rows": cards[: len(worst)],
            "Typical rows": cards[len(worst) :],
        }
    return found


def _advice(pace: dict[str, float]) -> str | None:
    if pace["waiting"] < 0.15 or pace["seconds"] * pace["waiting"] < 5:
        return None
    if pace["workers"] < pace["cores"] - 1:
        return f"Raise data.num_workers from {pace['workers']}, up to {pace['cores'] - 1}."
    return (
        "Every core is busy. Ask for more cores, put data.cache_dir on a local disk, or lighten "
        "the augmentation. For images, a larger preprocessor.decoded_cache_gb spares the decoding."
    )
