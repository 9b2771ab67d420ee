"""No command destroys a file that it did not write."""

import os
import shutil

import pytest
import torch

from kindling_project.engine.files import replacing
from kindling_project.engine.reports.pages import number
from tests.harness import ROOT, Command, read_csv, start, train


def test_two_jobs_with_one_output_each_write_a_whole_file(tmp_path):
    with replacing(tmp_path / "out.csv") as slow:
        slow.write(b"slow ")
        with replacing(tmp_path / "out.csv") as quick:
            quick.write(b"quick and much longer")
        assert (tmp_path / "out.csv").read_bytes() == b"quick and much longer"
        slow.write(b"job")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"slow job"]


@pytest.mark.parametrize(
    "command",
    [
        "train +experiment=custom run_dir=hdfs://bucket/run",
        "train +experiment=custom run_dir=https://bucket/sweep seed=0,1 --multirun",
        "prepare +experiment=custom data.cache_dir=az://bucket/cache",
        "predict run_dir=run input=new.csv output=hdfs://bucket/out.csv",
        "export run_dir=run output=https://example.org/model",
    ],
)
def test_an_address_never_becomes_a_local_folder(tmp_path, command):
    assert "cannot be an address" in Command(tmp_path, *command.split()).is_refused()
    assert not list(tmp_path.glob("[!.]*"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    (folder / "in").mkdir()
    for name in ("train.csv", "in/new.csv", "other.csv"):
        shutil.copy(ROOT / "samples/subscribers.csv", folder / name)
    os.link(folder / "in/new.csv", folder / "linked.csv")
    train(folder, "tabular", "run", "data.path=train.csv", "trainer.max_steps=1")
    return folder


@pytest.mark.parametrize(
    ("source", "output", "cause"),
    [
        ("in", "in/new.csv", "overwrite the input"),
        ("in/*.csv", "in/../in/new.csv", "overwrite the input"),
        ("in/new.csv", "linked.csv", "overwrite the input"),
        ("in", "train.csv", "was trained on"),
        ("in", "other.csv", "not a file of predictions"),
        ("in", "run/history.csv", "not a file of predictions"),
    ],
)
def test_predictions_replace_no_other_file(folder, source, output, cause):
    before = (folder / output).read_bytes()
    command = Command(folder, "predict", "run_dir=run", f"input={source}", f"output={output}")
    assert cause in command.is_refused()
    assert (folder / output).read_bytes() == before


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_predictions_replace_an_empty_file_and_earlier_predictions(folder, name):
    (folder / name).touch()
    for _ in range(2):
        Command(folder, "predict", "run_dir=run", "input=in", f"output={name}").succeeds()
    assert (folder / name).stat().st_size > 400


def test_a_run_does_not_export_its_splits_over_its_input(tmp_path):
    options = ("+experiment=tabular", "run_dir=run", "export_splits=csv")
    Command(tmp_path, "prepare", *options).succeeds()
    again = Command(tmp_path, "prepare", *options, "data.path=run/splits", "data.subset=50")
    assert "overwrite its input" in again.is_refused()
    assert len(read_csv(tmp_path / "run/splits/train.csv")) == 320


def test_a_model_cards_scores_are_those_of_its_weights(lab):
    options = ("task._target_=stops.Stops", "trainer.max_epochs=1", "optimizer.lr=1e-3")
    (lab / "stops.py").write_text(
        "from kindling_project.tasks.custom import Custom\n"
        "from probes import Recording\n"
        "class Stops(Recording, Custom): pass\n"
    )
    first = train(lab, "custom", "run", *options)
    Command(lab, "export", "run_dir=run", "output=first").succeeds()
    assert f"| test/loss | {number(first['test/loss'])} |" in (lab / "first/README.md").read_text()

    longer = (*options, "trainer.max_epochs=9", "extend=true")
    assert start(lab, "custom", "run", *longer, AT="45:0:SIGTERM").wait() == 143
    assert not (lab / "run/metrics.json").exists()
    Command(lab, "export", "run_dir=run", "output=second").succeeds()
    best = torch.load(lab / "run/checkpoints/best.ckpt")["run"]["validation"]["loss"]
    card = (lab / "second/README.md").read_text()
    assert best < first["validation/loss"]
    assert f"| validation/loss | {number(best)} |" in card
    assert "test/" not in card
