"""A module's scores on the validation and test splits."""

import re
from contextlib import closing
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from .. import ranks
from ..batches.datamodule import DataModule
from ..preparation.lineage import Lineage
from ..preprocessing.rows import Rows
from ..runs import storage
from ..runs.config import Config, flatten
from ..runs.folder import RunFolder
from ..secrets import masked
from . import trainers
from .watchdog import watchdogs


def score(
    config: Config, run: RunFolder, data: DataModule, module: LightningModule
) -> dict[str, float]:
    """The best checkpoint's scores: those it had in validation, and new ones on the test split."""
    validation = storage.load_entry(run.best)["validation"]
    scores = {f"validation/{name}": value for name, value in validation.items()}
    tests = len(data.prepared.rows("test")) and config["trainer"].get("limit_test_batches") != 0
    if tests and is_overridden("test_step", module):
        minutes = config.get("stuck_minutes")
        trainer = trainers.for_scoring(config, data, watchdogs(run, minutes, live_feed=False))
        with closing(data):
            trainer.test(module, datamodule=data, verbose=False)
        scores |= {f"test/{name}": value for name, value in scores_of(trainer, "test").items()}
    return scores


def describe_scored(run: RunFolder, overrides: Config, data: DataModule) -> dict[str, Any]:
    """The entries of evaluation.json that say which rows its scores are of."""
    given = masked("data", overrides["data"])
    stored = run.config["data"]
    prepared = data.prepared
    rows = Rows(prepared.examples, prepared.rows("test"))
    return {
        "data/path": given.get("path") or stored["test_path"] or stored["path"],
        "data/split": "all" if "path" in given else "test",
        "data/overrides": " ".join(f"{key}={value}" for key, value in flatten(given, "data.")),
        "data/fingerprint": data.fingerprint,
        "data/truncated_rows": prepared.encoder.preprocessor.count_truncated(rows),
    }


def count_trained_rows(run: RunFolder, data: DataModule) -> int | None:
    """How many of the scored rows the run or its ancestors trained on, if its folder can tell."""
    if not (file := run.path / "lineage.parquet").exists():
        return None
    prepared = data.prepared
    rows = Rows(prepared.examples, prepared.rows("test")).array("index")
    found = Lineage.read(file).find(prepared.identities, rows)
    return int((found.trained & ~found.guessed).sum())


def scores_of(trainer: Trainer, split: str) -> dict[str, float]:
    """A Task's scores, or what an ordinary LightningModule logged, such as val_loss."""
    if scores := getattr(trainer.lightning_module, "scores", None):
        return scores
    prefix = rf"^({split}|{split[:3]})[/_]"
    logged = trainer.callback_metrics.items()
    return ranks.on_rank_zero(
        lambda: {re.sub(prefix, "", k): float(v) for k, v in logged if re.match(prefix, k)}
    )
