"""A trained run on other files: they are read by their own form, and cut rows are counted."""

import pytest

from tests.harness import Command, read_json, tiny_overrides, train, write_csv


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
