"""Implements evaluate.py, which scores a run's best checkpoint on its own splits or other data."""

from .. import ranks
from ..files import write_json
from ..pipeline import PreparedData
from ..preparation.lineage import Lineage
from ..preprocessing.rows import Rows
from ..runs import build, storage
from ..runs.folder import RunFolder
from ..runs.raw_config import RawConfig, flatten
from ..runs.saved import open_config, open_data, open_model
from ..secrets import masked
from ..terminal import say, say_data, say_scores, say_truncated
from ..training.scoring import score


def evaluate(overrides: RawConfig) -> None:
    run = RunFolder(overrides["run_dir"])
    config = open_config(run, overrides)
    is_other_data = "path" in overrides["data"]
    if is_other_data:
        stats = storage.load_entry(run.best)["stats"]
        datamodule = build.set_up(build.build_datamodule(config, stats=stats, test_rows="all"))
        say_data(datamodule.data.prepared.report | {"notes": datamodule.data.source.notes})
    else:
        datamodule = open_data(config, run)
    scores = score(config, run, datamodule, open_model(config, run))
    if is_other_data:
        scores = {name: value for name, value in scores.items() if name.startswith("test/")}

    prepared = datamodule.data.prepared
    rows = Rows(prepared.examples, prepared.rows("test"))
    truncated = prepared.encoder.preprocessor.count_truncated(rows)
    details = _describe_rows(run, overrides, datamodule.data) | {"data/truncated_rows": truncated}
    trained = _count_trained(run, datamodule.data, rows) if is_other_data else 0
    if trained:
        details["data/trained_rows"] = trained
        say(f"Warning: the model was trained on {trained:,} of these rows, which inflates scores.")
    say_truncated(truncated)
    say_scores(scores)
    ranks.on_rank_zero(lambda: write_json(run.path / "evaluation.json", scores | details))


def _describe_rows(run: RunFolder, overrides: RawConfig, data: PreparedData) -> dict[str, object]:
    """Returns the entries of evaluation.json that say which rows were scored."""
    changes = masked("data", overrides["data"])
    stored = run.config["data"]
    return {
        "data/path": changes.get("path") or stored["test_path"] or stored["path"],
        "data/split": "all" if "path" in changes else "test",
        "data/overrides": " ".join(f"{key}={value}" for key, value in flatten(changes, "data.")),
        "data/fingerprint": data.fingerprint,
    }


def _count_trained(run: RunFolder, data: PreparedData, rows: Rows) -> int:
    """Counts the rows that the run or its ancestors are known to have trained on."""
    file = run.path / "lineage.parquet"
    if not file.exists():
        return 0
    matches = Lineage.read(file).find(data.prepared.identities, rows.array("index"))
    return int((matches.trained & ~matches.guessed).sum())
