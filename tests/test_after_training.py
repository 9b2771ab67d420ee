"""Comparing runs, searching, disputed labels, loggers, and runs from other people."""

import json
import re
import shutil
import signal
import sqlite3
import time
from fractions import Fraction

import numpy as np
import pytest
import torch
import yaml
from sklearn.metrics import roc_auc_score

from kindling_project.engine import classification
from kindling_project.engine.errors import UserError
from kindling_project.engine.reports import intervals
from kindling_project.engine.reports.classes import quick_resampling
from kindling_project.engine.reports.intervals import bootstrap
from kindling_project.engine.runs import provenance
from kindling_project.engine.runs.config import Section
from kindling_project.engine.runs.trained import TrainedModel
from kindling_project.tasks import supervised
from tests.harness import (
    QUIET,
    Command,
    read_csv,
    read_json,
    start,
    tiny_overrides,
    train,
    write_csv,
)

NAMES = ["ant", "bee", "cow"]
TABLE = ("+experiment=tabular", *QUIET, "data.path=d.csv", "model.width=32")


def table(folder, flipped=(), rows=300):
    """Three classes that lie well apart, and 25 customers."""
    generator = np.random.default_rng(0)
    lines = [
        (n % 3 + generator.normal(0, 0.1), f"c{n % 25}", NAMES[(n + (n in flipped)) % 3])
        for n in range(rows)
    ]
    write_csv(folder / "d.csv", [("x", "customer", "label"), *lines])


def test_grouped_folds_over_two_seeds_are_one_command_and_find_flipped_labels(tmp_path):
    flipped = set(range(5, 300, 20))
    table(tmp_path, flipped)
    options = ("data.columns.group=customer", "trainer.max_epochs=16", "data.batch_size=16")
    sweep = ("data.split.folds=5", "seed=0,1", "run_dir=sweep")
    output = Command(tmp_path, "train", "--multirun", *TABLE, *options, *sweep).succeeds()
    assert output.count("25 groups are held out once.") == 2
    held = read_csv(tmp_path / "sweep/held_out.csv")
    assert sorted(row["group"] for row in held) == sorted(f"c{n}" for n in range(25))
    assert all(row["seed 0"] == row["seed 1"] in list("01234") for row in held)
    scores = [read_json(path)["test/accuracy"] for path in tmp_path.glob("sweep/*/metrics.json")]
    [summary] = read_csv(tmp_path / "sweep/comparison.csv")
    found = [float(summary[key]) for key in ("runs", "test/accuracy", "test/accuracy sd")]
    assert found == pytest.approx([10, np.mean(scores), np.std(scores, ddof=1)])

    Command(tmp_path, "audit", "run_dir=sweep", "trainer.accelerator=cpu").succeeds()
    disputed = read_csv(path := tmp_path / "sweep/disputed_labels.csv")
    assert {int(row["row"]) for row in disputed[: len(flipped)]} == flipped
    assert "your corrections" in Command(tmp_path, "audit", "run_dir=sweep").is_refused()

    filled = [row | {"corrected": row["suggested"].upper()} for row in disputed[: len(flipped)]]
    filled[0] |= {"corrected": "", "drop": "x"}
    write_csv(path, [filled[0].keys(), *(row.values() for row in filled)], delimiter=";")
    scores = train(tmp_path, "tabular", "fixed", *TABLE, *options, f"data.corrections={path}")
    assert scores["test/accuracy"] == scores["validation/accuracy"] == 1
    report = read_json(tmp_path / "fixed/data_report.json")
    assert (report["labels"], report["rows"]["dropped"]) == (NAMES, 1)

    table(tmp_path)
    stale = start(tmp_path, "tabular", "stale", *TABLE, f"data.corrections={path}")
    assert "no such row" in stale.is_refused()


def test_settings_are_ranked_by_validation_alone(tmp_path):
    sections = {"logger": None, "data": {"dataset": None}}
    for name, (rate, validation, test) in {"a": (1, 0.3, 0.1), "b": (2, 0.2, 0.9)}.items():
        (run := tmp_path / "runs" / name).mkdir(parents=True)
        monitor = {"name": "mse", "mode": "min"}
        files = {
            "run.json": {"status": "finished", "monitor": monitor, "data_fingerprint": ""},
            "config.yaml": {"optimizer": {"lr": rate}, "note": f"<b>{name}"} | sections,
            "metrics.json": {"validation/mse": validation, "test/mse": test},
            "data_report.json": {"fold_split": None},
        }
        for file, content in files.items():
            (run / file).write_text(json.dumps(content))
    Command(tmp_path, "compare", "run_dir=runs").succeeds()
    ranked = read_csv(tmp_path / "runs/comparison.csv")
    assert [(row["optimizer.lr"], row["note"]) for row in ranked] == [("2", "<b>b"), ("1", "<b>a")]
    assert "<b>b" not in (tmp_path / "runs/comparison.html").read_text()


def test_a_killed_search_goes_on_with_the_same_trials(tmp_path):
    table(tmp_path, rows=90)
    space = ("optimizer.lr=tag(log,interval(1e-5,1e-2))", "data.batch_size=8,16", "trials=3")
    arguments = (*TABLE, *space, "trainer.max_epochs=2", "run_dir=search")
    first = Command(tmp_path, "search", *arguments)
    while not list(tmp_path.glob("search/trial-002/*/run.json")) and first.process.is_alive():
        time.sleep(0.01)
    first.kill()
    assert first.wait() == -signal.SIGKILL, first.output
    output = Command(tmp_path, "search", *arguments).succeeds()
    assert "Trial 1 of" not in output
    assert re.search("Trial 2 of.*", output)[0] in first.output
    assert len({row["optimizer.lr"] for row in read_csv(tmp_path / "search/comparison.csv")}) == 3
    other = Command(tmp_path, "search", *arguments, "model.depth=3")
    assert "another search" in other.is_refused()


def tensorboard_steps(folder, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "run/tensorboard")).Reload()
    return [event.step for event in events.Scalars(name)]


def mlflow_steps(folder, name):
    database = sqlite3.connect(folder / "mlflow.db")
    assert database.execute("select status from runs").fetchall() == [("FINISHED",)]
    query = "select step from metrics where key = ? order by step"
    return [step for (step,) in database.execute(query, [name])]


def wandb_steps(folder, name):
    from wandb.proto.wandb_internal_pb2 import Record

    files, steps = sorted(folder.glob("run/wandb/offline-run-*/run-*.wandb")), []
    assert {file.stem for file in files} == {f"run-{read_json(folder / 'run/run.json')['id']}"}
    for content in (file.read_bytes() for file in files):
        place, parts = 7, b""  # LevelDB's log: a checksum, a length and a kind before each part
        while (place := place + (left if (left := -place % 32768) < 7 else 0)) < len(content):
            size, kind = (
                int.from_bytes(content[place + 4 : place + 6], "little"),
                content[place + 6],
            )
            parts, place = parts + content[place + 7 : place + 7 + size], place + 7 + size
            if kind in (1, 4):
                items, parts = Record.FromString(parts).history.item, b""
                row = {item.key or item.nested_key[0]: item.value_json for item in items}
                steps += [int(row["trainer/global_step"])] if name in row else []
    return steps


@pytest.mark.parametrize("logger", ["tensorboard", "mlflow", "wandb"])
def test_a_logger_continues_its_run_and_gets_no_secret(lab, logger):
    secret = "hf_s3cr3tValue"
    options = ["task._target_=probes.Probe", "data.dataset._target_=probes.Numbers"]
    options += [f"logger={logger}", "data.batch_size=8", "trainer.max_steps=6"]
    options += ["trainer.log_every_n_steps=1", "data.hub_revision='${oc.env:HF_TOKEN}'"]
    options += ["logger.offline=true"] * (logger == "wandb")
    environment = {"HF_TOKEN": secret, "WANDB_ERROR_REPORTING": "false"}
    environment |= {f"WANDB_{kind}_DIR": str(lab) for kind in ("CACHE", "CONFIG", "DATA")}
    assert start(lab, "custom", "run", *options, AT="3:0:SIGTERM", **environment).wait() == 143
    assert "Warning" not in start(lab, "custom", "run", *options, **environment).succeeds()
    steps = globals()[f"{logger}_steps"]
    assert (steps(lab, "train/loss"), steps(lab, "test/loss")) == ([1, 2, 3, 4, 5, 6], [6])
    files = [file for file in lab.rglob("*") if file.is_file()]
    assert not [file for file in files if secret.encode() in file.read_bytes()]


@pytest.mark.parametrize("logger", ["tensorboard", "mlflow", "wandb"])
def test_a_retry_with_other_settings_works_under_every_logger(lab, logger):
    options = [f"logger={logger}", "trainer.max_steps=5", "trainer.log_every_n_steps=1"]
    options += ["logger.offline=true"] * (logger == "wandb")
    environment = {f"WANDB_{kind}_DIR": str(lab) for kind in ("CACHE", "CONFIG", "DATA")}
    environment["WANDB_ERROR_REPORTING"] = "false"
    failing = start(lab, "custom", "run", *options, "optimizer.lr=1e30", **environment)
    assert "lower optimizer.lr" in failing.is_refused()
    train(lab, "custom", "run", *options, "optimizer.lr=1e-3", **environment)
    assert "error" not in read_json(lab / "run/run.json")
    if logger == "tensorboard":
        assert (
            yaml.safe_load((lab / "run/tensorboard/hparams.yaml").read_text())["optimizer.lr"] < 1
        )
    elif logger == "mlflow":
        (lab / "mlflow.db").unlink()
        train(
            lab,
            "custom",
            "run",
            *options,
            "optimizer.lr=1e-3",
            "trainer.max_steps=6",
            "extend=true",
        )


@pytest.fixture(scope="module")
def received(tmp_path_factory):
    folder = tmp_path_factory.mktemp("received")
    options = tiny_overrides("text_classification", folder)
    train(folder, "text_classification", "run", *options, "trainer.max_steps=1")
    return folder / "run"


@pytest.fixture
def run(received, tmp_path):
    return shutil.copytree(received, tmp_path / "run")


def test_three_lines_of_python_give_a_row_for_each_row(run):
    found = TrainedModel(run).predict([{"text": "Hello"}, {"text": None}, {"text": "A bill"}])
    assert [error is None for error in found["error"].to_pylist()] == [True, False, True]
    assert found["prediction"].null_count == 1
    renamed = TrainedModel(run, columns={"text": "body"})
    assert renamed.predict([{"text": "Hello"}]) == renamed.predict([{"body": "Hello"}])
    quick = TrainedModel(run, bfloat16=True).predict([{"text": "Hello"}])
    assert 0 < abs(quick["score"][0].as_py() - found["score"][0].as_py()) < 0.01


@pytest.mark.parametrize(
    "target",
    [
        "builtins.print",
        "torch.load",
        "kindling_project.tasks.base.torch.load",
        "kindling_project.engine.commands.cli.command",
    ],
)
def test_a_run_cannot_name_other_code(run, target):
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["model"]["extra"] = [{"_target_": target}]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(UserError, match="allow-list"):
        TrainedModel(run)


def test_a_models_own_code_is_not_run(run):
    (run / "model/own.py").write_text(f"open({str(run / 'ran')!r}, 'w')")
    config = read_json(run / "model/config.json")
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (run / "model/config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="cannot read"):
        TrainedModel(run)
    assert not (run / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"extra": Fraction(1)}, "more than weights"), ({"run": {"format": 99}}, "newer version")],
)
def test_a_checkpoint_with_objects_or_of_a_later_format_is_refused(run, change, message):
    path = run / "checkpoints/best.ckpt"
    torch.save(torch.load(path, weights_only=True) | change, path)
    with pytest.raises(UserError, match=message):
        TrainedModel(run)


def test_a_report_stands_alone_and_shows_text_as_text(tmp_path):
    rows = [(f"<script>{n}</script>", f"<i>{n % 2}") for n in range(60)]
    write_csv(tmp_path / "d.csv", [("text", "label"), *rows])
    options = (*tiny_overrides("text_classification", tmp_path), "trainer.max_steps=2")
    train(tmp_path, "text_classification", "run", *options, "data.path=d.csv")
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert all(part in page for part in ("&lt;script&gt;", "95% interval", "Confusion", "waited"))
    assert not re.search(r"<script|<i>|https?:|src=", page)


@pytest.mark.parametrize(("copies", "rows"), [(1, 400), (10, 400), (1, 100_000)])
def test_an_interval_is_as_wide_as_the_independent_rows_allow(copies, rows):
    clusters = np.arange(rows).repeat(copies)
    outputs = {"right": torch.tensor(clusters % 5 > 0), "loss": 0.0}

    def score(drawn):
        return {"accuracy": drawn["right"].double().mean()}

    found = bootstrap(score, outputs, {"accuracy": 0.8}, clusters, np.ones(len(clusters)))
    low, high = found["accuracy"]
    assert high - low == pytest.approx(2 * 1.96 * (0.8 * 0.2 / rows) ** 0.5, rel=0.25)


def test_a_run_records_the_libraries_that_its_project_has(monkeypatch):
    monkeypatch.setattr(provenance, "LIBRARIES", ("torch", "not-installed"))
    trainer = {"accelerator": "cpu", "devices": 1, "num_nodes": 1}
    assert provenance.environment(Section("trainer", trainer))["versions"].keys() == {
        "python",
        "torch",
    }


def test_many_classes_get_the_scores_and_intervals_of_few(monkeypatch):
    torch.manual_seed(0)
    labels = torch.randint(30, (1500,))
    logits = torch.randn(1500, 31) + 2 * torch.nn.functional.one_hot(labels, 31)
    outputs = {"logits": logits, "labels": labels, "loss": 0.0}
    target = {"kind": "classes", "names": list(map(str, range(31)))}
    task = supervised.Supervised(
        stats={"target": target}, model=torch.nn.Identity, optimizer=None, scheduler=None
    )
    monkeypatch.setattr(classification, "BLOCK", 7000)
    scores = {name: float(value) for name, value in task.score(outputs).items()}
    probabilities = logits.double().softmax(1)
    areas = [roc_auc_score(labels == n, probabilities[:, n]) for n in range(30)]
    assert scores["auroc"] == pytest.approx(np.mean(areas), abs=1e-6)
    assert classification.scores_of_many_classes(logits, labels) == pytest.approx(scores, abs=1e-6)

    def widths():
        found = bootstrap(
            *quick_resampling(outputs, scores), scores, np.arange(1500), np.ones(1500)
        )
        return {name: high - low for name, (low, high) in found.items()}

    monkeypatch.setattr(intervals, "LEAST_DRAWS", 150)
    exact = widths()
    monkeypatch.setattr(classification, "MANY_CLASSES", 20)
    assert widths() == pytest.approx(exact, rel=0.25)


@pytest.mark.parametrize("seed", range(5))
def test_many_labels_get_the_scores_that_torchmetrics_gives_to_few(seed):
    torch.manual_seed(seed)
    labels = (torch.rand(200, 9) < torch.rand(9)).to(torch.uint8)
    logits = torch.randn(200, 9) + 3 * labels - 1.5
    labels[:, 0], logits[:, 0] = 0, -5  # a label that is never true or predicted
    few = supervised.multi_label_scores(logits.double().sigmoid(), labels.long())
    many = classification.scores_of_many_classes(logits, labels)
    assert many == pytest.approx({name: float(value) for name, value in few.items()}, abs=1e-6)
