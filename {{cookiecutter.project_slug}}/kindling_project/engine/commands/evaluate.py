"""Implements evaluate.py, which scores a run's checkpoint on its own splits or on other data."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from .. import ranks
from ..errors import UserError
from ..files import write_json
from ..modules.task import BaseTask
from ..pipeline import PreparedData
from ..preparation.lineage import Lineage
from ..preprocessing.rows import Rows
from ..pretrained import model_folder
from ..runs import build, devices, precision, storage
from ..runs.ancestry import weights_file
from ..runs.config import Config
from ..runs.folder import RunFolder, open_run
from ..runs.raw_config import RawConfig, flatten
from ..runs.saved import open_config, open_data
from ..runs.weights import open_model
from ..secrets import masked
from ..terminal import say, say_data, say_scores, say_truncated
from ..training import initial
from ..training.scoring import score


def evaluate(overrides: RawConfig) -> None:
    run = open_run(overrides["run_dir"], overrides["checkpoint"])
    config = open_config(run, overrides)
    has_own_loaders = run.record.get("own_loaders", False)
    is_other_data = "path" in overrides["data"] or (has_own_loaders and overrides["datamodule"])
    if not is_other_data:
        datamodule = open_data(config, run)
    elif has_own_loaders:
        datamodule = build.build_datamodule(config)
        datamodule.prepare_data()
    else:
        stats = storage.load_entry(run.weights)["stats"]
        datamodule = build.set_up(build.build_datamodule(config, stats=stats, test_rows="all"))
        say_data(datamodule.data.prepared.report | {"notes": datamodule.data.source.notes})
    values = None
    if is_other_data and not has_own_loaders and (run.path / initial.FILE).exists():
        values = _precompute(config, run, datamodule.data)
    task = open_model(config, run)
    if isinstance(task, BaseTask) and initial.precomputes(task):
        initial.load_precomputed(task, run)
        task.initial_values = values or task.initial_values
    scores = score(config, run, datamodule, task)
    if is_other_data:
        scores = {name: value for name, value in scores.items() if name.startswith("test/")}

    details = _describe_rows(run, overrides)
    if not has_own_loaders:
        details |= _check_rows(run, datamodule.data, is_other_data)
    if overrides["threshold"] is not None:
        details["threshold"] = overrides["threshold"]
        scores = {name: value for name, value in scores.items() if name.startswith("test/")}
    if run.weights != run.best:
        details["checkpoint"] = run.weights.name
    say_scores(scores, dict(getattr(task, "score_titles", ())))
    ranks.on_rank_zero(lambda: write_json(run.path / "evaluation.json", scores | details))
    ranks.on_rank_zero(lambda: run.publish("evaluation.json"))


def _precompute(config: Config, run: RunFolder, data: PreparedData) -> tuple[np.ndarray, Tensor]:
    """Builds the model that the run started from, and has it precompute the new rows."""
    stored = run.config
    if not stored["model"].get("pretrained"):
        raise UserError("This run started from random weights, so only its own rows can be scored.")
    start: RawConfig = {"pretrained": True}
    if not config.model.get("base_weights"):
        start["base_weights"] = str(model_folder(stored["model"]["name"]))
    trainer = config.raw["trainer"] | {"strategy": "auto"}
    config = Config.read(config.raw | {"model": config.raw["model"] | start, "trainer": trainer})
    task = cast(BaseTask, build.build_task(config, data.stats))
    if stored["init_from"]:
        storage.load_matching(task, weights_file(stored["init_from"]), [])
    device = devices.own_device(trainer)
    dtype = precision.for_predicting("auto", storage.load(run.weights, mmap=True), task, device)
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        initial.precompute(task.to(device).eval(), data, ("test",))
    assert task.initial_values is not None
    return task.initial_values


def _describe_rows(run: RunFolder, overrides: RawConfig) -> dict[str, object]:
    """Returns the entries of evaluation.json that say which rows were scored."""
    changes = {name: masked(name, overrides[name]) for name in ("data", "datamodule")}
    typed = [f"{key}={value}" for key, value in flatten(changes) if value != {}]
    stored = run.config["data"]
    return {
        "data/path": changes["data"].get("path") or stored["test_path"] or stored["path"],
        "data/split": "all" if "path" in changes["data"] else "test",
        "data/overrides": " ".join(typed),
    }


def _check_rows(run: RunFolder, data: PreparedData, is_other_data: bool) -> dict[str, object]:
    """Warns of rows that were truncated or trained on, and returns their counts."""
    prepared = data.prepared
    rows = Rows(prepared.examples, prepared.rows("test"))
    truncated = prepared.encoder.preprocessor.count_truncated(rows)
    details = {"data/fingerprint": data.fingerprint, "data/truncated_rows": truncated}
    lineage = run.path / "lineage.parquet"
    if (
        is_other_data
        and lineage.exists()
        and (trained := data.count_trained(Lineage.read(lineage)))
    ):
        details["data/trained_rows"] = trained
        say(f"Warning: the model was trained on {trained:,} of these rows, which inflates scores.")
    say_truncated(truncated)
    return details
