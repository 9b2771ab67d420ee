"""Runs that were stored in each format still open whole. stored_runs/make.py made the archives."""

import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from test_delivery import assert_alike

from kindling_project.engine.runs.folder import FORMAT
from tests.harness import Command, read_csv, read_history, read_json, read_scores, start

ARCHIVES = Path(__file__).with_name("stored_runs")
STORED_TASKS = """
    image_classification text_classification tabular custom causal_lm masked_lm
    token_classification seq2seq object_detection image_text audio_classification forecasting
""".split()  # noqa: SIM905
TASKS_SINCE_FORMAT_2 = ["preference", "segmentation", "text_embedding", "speech_recognition"]


@pytest.fixture(params=range(1, FORMAT + 1), ids="format {}".format)
def stored(request, tmp_path):
    with tarfile.open(ARCHIVES / f"format_{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert read_json(tmp_path / "runs/custom/run.json")["format"] == request.param
    return tmp_path


def assert_same_scores(path, expected):
    """A later release may add scores."""
    scores = read_scores(path)
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("name", [*STORED_TASKS, *TASKS_SINCE_FORMAT_2, "lora", "stopped"])
def test_a_stored_run_evaluates_predicts_exports_and_trains_on(stored, name):
    run, expected = stored / "runs" / name, stored / "expected" / name
    if name in TASKS_SINCE_FORMAT_2 and read_json(stored / "runs/custom/run.json")["format"] == 1:
        pytest.skip("The first release did not have this task.")
    case = read_json(expected / "case.json")

    Command(stored, "evaluate", f"run_dir={run}").succeeds()
    assert_same_scores(run / "evaluation.json", read_scores(expected / "evaluation.json"))

    files = (f"input={case['input']}", "output=out.parquet")
    Command(stored, "predict", f"run_dir={run}", *files).succeeds()
    before = pq.read_table(expected / "predictions.parquet").to_pylist()
    now = pq.read_table(stored / "out.parquet").to_pylist()
    if name == "object_detection":  # boxes of nearly equal score may change places
        for row in before + now:
            row["prediction"] = [box["score"] for box in row["prediction"][:3]]
    if name == "segmentation":
        for folder, rows in ((expected, before), (stored, now)):
            for row in rows:
                row["prediction"] = np.asarray(Image.open(folder / row["prediction"])).mean().item()
                del row["pixels"]  # A pixel on a border may fall either way.
    if name == "forecasting" and "start" in before[0]:  # It then had a forecast in each input row.
        series = [row["series"] for row in read_csv(stored / case["input"])]
        latest = dict(zip(series, before, strict=True))
        before = [
            {"series": name, "prediction": value}
            for name, row in latest.items()
            for value in row["prediction"]["demand"]
        ]
    assert_alike(before, now)

    Command(stored, "export", f"run_dir={run}", "output=exported").succeeds()
    assert (stored / "exported/README.md").exists()

    history = read_history(run)
    longer = () if name == "stopped" else ("trainer.max_epochs=3", "extend=true")
    output = start(stored, case["experiment"], run, *case["overrides"], *longer).succeeds()
    assert "Continuing from step" in output
    assert read_history(run)[: len(history)] == history
    assert len(read_history(run)) > len(history)
    if name == "stopped":
        assert_same_scores(run / "metrics.json", case["unbroken"])
