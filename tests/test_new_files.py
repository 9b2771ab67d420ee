"""A trained run on other files: they are read by their own form, and cut rows are counted."""

import pandas as pd
import pytest

from tests.harness import Command, read_csv, read_json, tiny_overrides, train, write_csv


def predict(folder, name, *keys):
    return Command(folder, "predict", "run_dir=run", f"input={name}", "output=out.csv", *keys)


@pytest.mark.parametrize("task", ["text_classification", "masked_lm", "seq2seq", "causal_lm"])
def test_predict_and_evaluate_count_the_rows_that_they_cut(tmp_path, task):
    options = (*tiny_overrides(task, tmp_path), "preprocessor.max_length=40", "trainer.max_steps=1")
    train(tmp_path, task, "run", *options)
    label = (read_json(tmp_path / "run/data_report.json")["labels"] or ["a"])[0]
    rows = [(text, text, "a", label) for text in ("a b", "a " * 20, "a " * 60, "b " * 90)]
    write_csv(tmp_path / "new.csv", [("text", "prompt", "response", "label"), *rows])
    assert "2 rows are longer" in predict(tmp_path, "new.csv", "trainer.devices=2").succeeds()
    if task != "causal_lm":  # which drops a row whose answer is cut off, and lists it
        output = Command(tmp_path, "evaluate", "run_dir=run", "data.path=new.csv").succeeds()
        evaluation = read_json(tmp_path / "run/evaluation.json")
        assert "2 rows are longer" in output
        scored = [evaluation[f"data/{key}"] for key in ("path", "split", "truncated_rows")]
        assert scored == ["new.csv", "all", 2]


def test_the_training_files_column_names_yield_to_a_new_files_header(tmp_path):
    rows = [(("ham", "spam")[n % 2], f"Message number {n}") for n in range(30)]
    write_csv(tmp_path / "old.tsv", rows, delimiter="\t")
    options = ("data.path=old.tsv", "data.column_names=[label,text]", "trainer.max_steps=1")
    train(
        tmp_path,
        "text_classification",
        "run",
        *options,
        *tiny_overrides("text_classification", tmp_path),
    )

    def predicted(rows, *keys):
        predict(tmp_path, write_csv(tmp_path / "new.csv", rows), *keys).succeeds()
        return [row["row"] for row in read_csv(tmp_path / "out.csv")]

    headed = [("id", "message"), ("a1", "You have won"), ("a2", "See you")]
    assert predicted(headed, "data.columns.text=message") == ["a1", "a2"]
    assert "If that is its header" in predict(tmp_path, "new.csv").is_refused()
    assert predicted([("Inbox",), ("Text", "id"), ("Hello", "b1")]) == ["b1"]
    assert predicted([("spam", "Hello"), ("ham", "text")]) == ["0", "1"]


def test_the_training_files_decimal_mark_yields_to_a_new_files_own(tmp_path):
    def table(name, mark, count):
        rows = [(f"{n}{mark}125", f"{n}{mark}250") for n in range(1, count)]
        return write_csv(
            tmp_path / name, [("x", "label"), *rows, (f"0{mark}5",) * 2], delimiter=";"
        )

    options = (
        f"data.path={table('old.csv', ',', 60)}",
        "data.decimal=comma",
        "trainer.max_steps=9",
    )
    train(tmp_path, "tabular", "run", *options)
    errors = []
    for mark in ",.":
        Command(
            tmp_path, "evaluate", "run_dir=run", f"data.path={table('new.csv', mark, 9)}"
        ).succeeds()
        errors.append(read_json(tmp_path / "run/evaluation.json")["test/mse"])
    assert errors[0] == errors[1]


def test_a_forecast_refuses_times_that_do_not_fit_the_trained_series(tmp_path):
    def series(times):
        rows = [(time, n % 7) for n, time in enumerate(times)]
        return write_csv(tmp_path / "series.csv", [("time", "sales"), *rows])

    days = pd.date_range("2024-01-01", periods=80)
    options = (f"data.path={series(days)}", "preprocessor.horizon=2", "trainer.max_steps=2")
    train(tmp_path, "forecasting", "run", *options)
    for unit in ("h", "W"):
        other = series(pd.date_range("2024-01-01", periods=80, freq=unit))
        assert "in steps of 1 days" in predict(tmp_path, other).is_refused()
    assert "'45292'" in predict(tmp_path, series(range(45292, 45372))).is_refused()
    for fitting in (days.strftime("%Y%m%d"), days.delete([3, 4, 9]), days[-1:]):
        predict(tmp_path, series(fitting)).succeeds()
        assert read_csv(tmp_path / "out.csv")[0]["time"].startswith("2024-03-21")


def test_evaluate_counts_the_rows_that_the_model_was_trained_on(tmp_path):
    rows = [(n / 7, "ab"[n % 2]) for n in range(100)]
    write_csv(tmp_path / "old.csv", [("x", "label"), *rows[:80]])
    write_csv(tmp_path / "new.csv", [("x", "label"), *rows[::-1]])
    train(tmp_path, "tabular", "run", "data.path=old.csv", "trainer.max_epochs=1")
    output = Command(tmp_path, "evaluate", "run_dir=run", "data.path=new.csv").succeeds()
    assert "trained on 64 of these rows" in output
    assert read_json(tmp_path / "run/evaluation.json")["data/trained_rows"] == 64
