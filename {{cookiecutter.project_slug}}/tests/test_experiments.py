"""What every experiment that runs on a bundled sample gets from the core, yours included."""

import re

import pytest

from .harness import (
    ROOT,
    Command,
    read_csv,
    read_json,
    read_scores,
    same_weights,
    start,
    tiny_overrides,
    train,
)

TEXTS = {path.stem: path.read_text("utf-8") for path in sorted(ROOT.glob("configs/experiment/*"))}
SAMPLES = {
    name: found[1] for name, text in TEXTS.items() if (found := re.search(r"project:(.*)}", text))
}


@pytest.fixture(scope="module", params=SAMPLES)
def trained(request, tmp_path_factory):
    """The folder, the experiment and its overrides, with a run on one process in `one`."""
    folder, name = tmp_path_factory.mktemp(request.param), request.param
    overrides = [
        "trainer.max_epochs=2",
        "data.batch_size=13",
        "scheduler=constant",
        "scheduler.warmup=0",
    ]
    overrides += tiny_overrides(name, folder)
    train(folder, name, "one", *overrides)
    return folder, name, overrides


def test_two_processes_give_the_scores_of_one(trained):
    folder, name, overrides = trained
    two = train(
        folder, name, "two", *overrides, "trainer.devices=2", "trainer.accumulate_grad_batches=2"
    )
    assert two == pytest.approx(read_json(folder / "one/metrics.json"), rel=1e-4, abs=1e-4)
    rows = read_json(folder / "one/data_report.json")["rows"]["test"]
    assert two["test/rows"] == rows or "horizon:" in TEXTS[name]  # whose rows are windows


def test_a_run_in_two_parts_ends_with_the_same_weights(trained):
    folder, name, overrides = trained
    train(folder, name, "parts", *overrides, "trainer.max_steps=2")
    output = start(folder, name, "parts", *overrides, "extend=true").succeeds()
    assert "Continuing from step 2" in output
    assert same_weights(folder / "one", folder / "parts")


def test_evaluate_repeats_the_test_scores(trained):
    folder = trained[0]
    Command(folder, "evaluate", "run_dir=one", "trainer.accelerator=cpu").succeeds()
    scores = read_scores(folder / "one/evaluation.json")
    assert scores == pytest.approx(read_json(folder / "one/metrics.json"), rel=1e-5)


def test_without_an_input_the_test_rows_are_predicted(trained):
    folder, _, _ = trained
    Command(folder, "predict", "run_dir=one", "output=test.csv").succeeds()
    tested = {row["row"] for row in read_csv(folder / "one/splits.csv") if row["split"] == "test"}
    rows = read_csv(folder / "test.csv")
    assert {row["row"] for row in rows} <= tested and any(not row["error"] for row in rows)


def test_predict_gives_a_row_for_each_row(trained):
    folder, name, _ = trained
    arguments = ("run_dir=one", f"input={ROOT / SAMPLES[name]}", "output=out.csv")
    Command(
        folder, "predict", *arguments, "trainer.accelerator=cpu", "trainer.devices=2"
    ).succeeds()
    rows, given = read_csv(folder / "out.csv"), read_csv(folder / "one/splits.csv")
    if "horizon:" not in TEXTS[name]:  # A forecast has a row for each future time.
        assert [row["row"] for row in rows] == [row["row"] for row in given]
    assert rows
    assert all("prediction" in row and not row["error"] for row in rows)
