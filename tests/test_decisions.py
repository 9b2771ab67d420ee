"""Calibrated probabilities, thresholds, and what predictions and exports make of them."""

import json
import re

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from test_delivery import assert_alike, without_the_project

from kindling_project.engine import Target, classification
from tests.harness import Command, read_csv, read_json, train, write_csv


def fitted(logits, labels, kind="classes", threshold="auto"):
    target = Target(kind, [str(number) for number in range(logits.shape[1])])
    calibration = classification.fit_calibration(torch.tensor(logits), torch.tensor(labels), target)
    return classification.decide(target, calibration, threshold)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("classes", [2, 5])
def test_timid_logits_from_a_balanced_sampler_get_their_true_probabilities(seed, classes):
    generator = np.random.default_rng(seed)
    prior = np.geomspace(1, 0.08, classes)
    labels = generator.choice(classes, 8000, p=prior / prior.sum())
    evidence = 2 * (generator.normal(size=(8000, classes)) + 2 * np.eye(classes)[labels])
    decision = fitted(0.5 * evidence, labels)
    true = softmax(evidence + np.log(prior), 1)
    assert np.abs(decision.probabilities(0.5 * evidence) - true).mean() < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_a_threshold_reaches_what_was_asked_with_the_most_of_the_other_score(seed):
    generator = np.random.default_rng(seed)
    logits = generator.normal(-3, 2, (3000, 3)).round(1)
    labels = (generator.random(logits.shape) < expit(logits)).astype(np.uint8)

    def scores(given):
        hits = (given & (labels > 0)).sum(0)
        return hits / given.sum(0).clip(1), hits / labels.sum(0)

    every = [scores(logits > cut) for cut in np.arange(-12.05, 8, 0.1)]
    for own, (name, level) in enumerate((("precision", 0.7), ("recall", 0.8))):
        found = scores(fitted(logits, labels, "multi_label", f"{name}:{level}").margins(logits) > 0)
        best = np.max([np.where(each[own] >= level, each[1 - own], 0) for each in every], 0)
        assert (found[own] >= level).all() and found[1 - own] == pytest.approx(best, abs=0.03)
    tuned, plain = (
        scores(fitted(logits, labels, "multi_label").margins(logits) > 0),
        scores(logits > 0),
    )
    assert (np.prod(tuned, 0) / np.sum(tuned, 0) > np.prod(plain, 0) / np.sum(plain, 0)).all()


def test_rare_buyers_are_found_and_the_threshold_travels(tmp_path):
    generator = np.random.default_rng(0)
    age, noise = generator.normal(size=(2, 4000)).round(3)
    bought = np.where(generator.random(4000) < expit(1.5 * age - 2.8), "yes", "no")
    write_csv(
        tmp_path / "d.csv", [("Age", "Noise", "Bought"), *zip(age, noise, bought, strict=True)]
    )
    train(
        tmp_path,
        "tabular",
        "run",
        "data.path=d.csv",
        "data.columns.label=Bought",
        "trainer.max_epochs=5",
        "data.split.validation=0.3",
    )
    assert read_json(tmp_path / "run/run.json")["breakdown"]["yes"]["recall"] > 0.35
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "macro F1" in page and "in use" in page
    assert re.search("columns that matter.*?<td>(\\w+)", page, re.DOTALL)[1] == "Age"

    options = ("run_dir=run", "threshold=recall:0.9")
    files = ("input=d.csv", "output=out.csv", "input_columns=[bought]")
    Command(tmp_path, "predict", *options, *files).succeeds()
    rows = read_csv(tmp_path / "out.csv")
    assert np.mean([row["prediction"] == "yes" for row in rows if row["bought"] == "yes"]) > 0.8
    mean = np.mean([float(row["probability_yes"]) for row in rows])
    assert mean == pytest.approx(np.mean(bought == "yes"), abs=0.025)

    Command(tmp_path, "export", *options, "output=exported").succeeds()
    given = [{"Age": float(x), "Noise": float(y)} for x, y in zip(age[:50], noise, strict=False)]
    example = re.search("```\n(.*?)```", (tmp_path / "exported/README.md").read_text(), re.DOTALL)[
        1
    ]
    code = f"{example}\nimport json, sys; print(json.dumps(predict(json.load(sys.stdin))))"
    [found] = without_the_project(tmp_path / "exported", code, given)
    assert (
        '"Age"' in example
        and "onnxruntime>=" in (tmp_path / "exported/requirements.txt").read_text()
    )
    numbers = [
        {k: json.loads(v) if k[:3] in ("sco", "pro") else v for k, v in r.items()} for r in rows
    ]
    assert_alike(found, numbers[:50])
    wrong = Command(tmp_path, "predict", "run_dir=run", "threshold=most", "output=x.csv")
    assert "precision:0.9" in wrong.is_refused()
