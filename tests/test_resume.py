"""Stopping loses nothing. The probe has 7 steps in each of 3 epochs."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import yaml
from probes import OVERRIDES, batches, seen
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import tiny
from tests.harness import (
    ROOT,
    Command,
    read_csv,
    read_history,
    read_json,
    same_weights,
    start,
    train,
    weights,
)

HARD = (*OVERRIDES, "trainer.devices=2", "data.num_workers=1", "model.dropout=0.3")
HARD += ("checkpoint.every_n_steps=3", "trainer.accumulate_grad_batches=2", "logger=tensorboard")


def go(lab, *arguments, **environment):
    return start(lab, "custom", "run", *HARD, *arguments, **environment)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    shutil.copy(Path(__file__).with_name("probes.py"), folder)
    go(folder).succeeds()
    return folder


def curve(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars("train/loss")]


def finish_and_compare(lab, unbroken, *arguments):
    go(lab, *arguments).succeeds()
    run, reference = lab / "run", unbroken / "run"
    assert same_weights(run, reference)
    assert same_weights(run, reference, "best")
    assert read_history(run) == read_history(reference)
    assert (run / "metrics.json").read_text() == (reference / "metrics.json").read_text()
    assert curve(run) == curve(reference)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def group_is_gone(command):
    """Whether no live process is left in the command's group. Zombies await their reaper only."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, group = path.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        if int(group) == command.process.pid and state != "Z":
            return False
    return True


@pytest.mark.parametrize(
    "kills",
    [
        [{"AT": "4:0:group-SIGKILL"}, {"AT": "7:1:group-SIGKILL"}, {"AT": "20:0:group-SIGKILL"}],
        [
            {"AT": "4:0:die-saving"},
            {"IN_VALIDATION": "14:0:die-saving"},
            {"IN_VALIDATION": "21:0:die-saving"},
        ],
    ],
    ids=["in steps", "in saves"],
)
def test_sigkill_changes_no_bit(lab, unbroken, kills):
    for environment in kills:
        assert go(lab, **environment).wait() == -signal.SIGKILL
    finish_and_compare(lab, unbroken)


def test_sigkill_at_random_moments_changes_no_bit(lab, unbroken):
    generator = random.Random(0)
    for attempt in range(4):
        command = go(lab, LOG=f"attempt{attempt}", SLOW="0.02")
        started = (lab / f"attempt{attempt}.jsonl").exists
        wait_until(lambda: started() or not command.process.is_alive())  # noqa: B023
        time.sleep(generator.uniform(0, 0.5))
        command.kill()
        command.wait()
    finish_and_compare(lab, unbroken)


def test_signals_save_at_the_next_step(lab, unbroken):
    stops = [
        ({"AT": "1:1:SIGTERM"}, signal.SIGTERM, 2),  # one rank only
        ({"AT": "3:0:SIGUSR1,4:1:SIGUSR1"}, signal.SIGUSR1, 4),
        ({"AT": "6:0:group-SIGINT"}, signal.SIGINT, 7),  # the workers too; an epoch's last step
        ({"AT": "9:0:group-SIGTERM"}, signal.SIGTERM, 10),
        ({"IN_VALIDATION": "14:1:group-SIGUSR1"}, signal.SIGUSR1, 14),
    ]
    for environment, number, step in stops:
        command = go(lab, **environment)
        assert command.wait() == 128 + number, command.output
        assert f"saved at step {step}." in command.output
        assert "Traceback" not in command.output
        assert read_json(lab / "run/run.json")["status"] == "stopped"
    finish_and_compare(lab, unbroken)
    assert batches(lab) == batches(unbroken)  # no step ran twice


@pytest.mark.parametrize("fault", ["5:1:SIGKILL", "5:0:SIGKILL", "5:1:raise", "5:0:parent"])
def test_no_process_outlives_a_dead_one(lab, fault):
    command = go(lab, AT=fault, SLOW="0.05")
    assert command.wait() != 0
    wait_until(lambda: group_is_gone(command), 20)
    assert ("ZeroDivisionError" in command.output) == fault.endswith("raise")
    assert not (lab / "run/metrics.json").exists()


@pytest.mark.parametrize("interval", ["null", "3"])
def test_resuming_on_other_devices_repeats_and_skips_no_row(lab, interval):
    common = (*OVERRIDES, f"trainer.val_check_interval={interval}", "trainer.max_steps=19")
    whole = train(lab, "custom", "whole", *common, LOG="whole")
    assert start(lab, "custom", "run", *common, "trainer.devices=3", AT="2:0:SIGTERM").wait() == 143
    layout = ("trainer.accumulate_grad_batches=3", "data.num_workers=2")
    assert start(lab, "custom", "run", *common, *layout, AT="11:0:SIGTERM").wait() == 143
    assert train(lab, "custom", "run", *common, "trainer.devices=2") == pytest.approx(
        whole, abs=1e-5
    )
    assert batches(lab) == batches(lab, "whole")
    validated = [
        [row["step"] for row in read_csv(lab / name / "history.csv") if row["validation/loss"]]
        for name in ("run", "whole")
    ]
    assert validated[0] == validated[1]
    assert validated[0][-1] == "19"


def test_early_stopping_carries_on_and_a_finished_run_trains_nothing(lab):
    options = (
        *OVERRIDES,
        "early_stopping.patience=3",
        "trainer.max_epochs=30",
        "checkpoint.mode=max",
    )
    train(lab, "custom", "whole", *options, LOG="whole")
    steps = len(batches(lab, "whole"))
    assert steps < 30 * 7
    assert start(lab, "custom", "run", *options, AT=f"{steps - 4}:0:SIGTERM").wait() == 143
    train(lab, "custom", "run", *options)
    assert "finished already" in start(lab, "custom", "run", *options).succeeds()
    assert batches(lab) == batches(lab, "whole")
    assert same_weights(lab / "run", lab / "whole", "best")


def test_changes_are_refused_with_the_difference(tmp_path):
    lines = (ROOT / "samples/subscribers.csv").read_text().splitlines(keepends=True)
    for name in ("a.csv", "moved.csv"):
        (tmp_path / name).write_text("".join(lines))
    options = ("data.path=a.csv", "trainer.max_epochs=1")
    train(tmp_path, "tabular", "run", *options)
    before = weights(tmp_path / "run")

    def again(*changes):
        return start(tmp_path, "tabular", "run", *options, *changes)

    assert "optimizer.lr: 0.01 -> 0.5" in again("optimizer.lr=0.5", "extend=true").is_refused()
    assert "extend=true" in again("trainer.max_epochs=2").is_refused()
    assert "finished already" in again("data.path=moved.csv").succeeds()
    (tmp_path / "a.csv").write_text("".join(lines).replace("basic", "plus", 1))
    assert "the data's rows" in again().is_refused()

    train(
        tmp_path,
        "tabular",
        "child",
        "data.path=moved.csv",
        "init_from=run",
        "optimizer.lr=0",
        "debug=one_batch",
    )
    best = weights(tmp_path / "run", "best")
    assert all(
        (weights(tmp_path / "child")[k] == best[k]).all() and (before[k] == best[k]).all()
        for k in best
    )


def test_a_full_disk_is_an_error_and_the_last_checkpoint_survives(lab, unbroken):
    assert go(lab, AT="4:0:disk-full").is_refused().count("No space left on device") == 1
    assert sorted(os.listdir(lab / "run/checkpoints")) == ["last.ckpt"]
    finish_and_compare(lab, unbroken)


def test_an_unwritable_or_foreign_folder_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write file/run" in start(tmp_path, "custom", "file/run").is_refused()
    (tmp_path / "config.yaml").write_text("mine")
    assert "would overwrite" in start(tmp_path, "custom", ".").is_refused()
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_loss_that_is_not_finite_names_its_step_and_rows(lab, unbroken):
    row = batches(unbroken)[4][0]
    output = go(lab, NAN_ROW=str(row)).is_refused()
    assert "The loss is nan at step 5" in output
    assert all(f"'{row}'" in output for row in batches(unbroken)[4])
    assert all(tensor.isfinite().all() for tensor in weights(lab / "run").values())


def test_two_jobs_never_share_a_folder(lab):
    first = start(lab, "custom", "run", *OVERRIDES, AT="1:0:wait")
    wait_until((lab / "waiting").exists)
    assert "Another job is running" in start(lab, "custom", "run", *OVERRIDES).is_refused()
    first.kill()
    assert len({entry["pid"] for entry in seen(lab)}) == 1


def test_a_run_goes_on_after_the_project_gains_a_key(tmp_path):
    """As when `cruft update` adds a task, and with it `data.pair`."""
    train(tmp_path, "tabular", "run", "trainer.max_steps=2")
    config = yaml.safe_load((file := tmp_path / "run/config.yaml").read_text())
    del config["data"]["pair"], config["data"]["corrections"], config["checkpoint"]["mode"]
    config["data"]["retired"] = None
    file.write_text(yaml.safe_dump(config))
    Command(tmp_path, "evaluate", "run_dir=run").succeeds()
    assert "Did you mean run?" in Command(tmp_path, "evaluate", "run_dir=ran").is_refused()
    longer = start(tmp_path, "tabular", "run", "trainer.max_steps=4", "extend=true")
    assert "Continuing from step 2" in longer.succeeds()


def test_so_does_one_whose_group_or_experiment_file_gains_a_key(tmp_path):
    options = ("trainer.max_steps=2", "extend=true")
    train(tmp_path, "tabular", "run", *options)
    config = yaml.safe_load((file := tmp_path / "run/config.yaml").read_text())
    del config["optimizer"]["weight_decay"], config["scheduler"]["warmup"]
    del config["trainer"]["precision"], config["trainer"]["num_sanity_val_steps"]
    del config["model"]["depth"], config["data"]["columns"]["ignore"], config["auto_epochs"]
    file.write_text(yaml.safe_dump(config))
    for change in ("model.depth=3", "scheduler.warmup=1", "+optimizer.amsgrad=true"):
        refusal = start(tmp_path, "tabular", "run", *options, change).is_refused()
        assert change.lstrip("+").partition("=")[0] in refusal
    longer = ("trainer.max_steps=4", "+optimizer.betas=[0.9,0.999]")
    assert (
        "Continuing from step 2" in start(tmp_path, "tabular", "run", *options, *longer).succeeds()
    )


@pytest.mark.parametrize("stop", ["", "10:0:SIGTERM"])
def test_a_run_that_lost_its_last_checkpoint_never_starts_over(lab, stop):
    start(lab, "custom", "run", *OVERRIDES, AT=stop).wait()
    (lab / "run/checkpoints/last.ckpt").unlink()
    kept = [lab / "run" / name for name in ("checkpoints/best.ckpt", "history.csv", "config.yaml")]
    before = [file.read_bytes() for file in kept]
    longer = (*OVERRIDES, "trainer.max_epochs=4", "extend=true")
    assert "init_from=run" in start(lab, "custom", "run", *longer).is_refused()
    assert [file.read_bytes() for file in kept] == before
    kept[0].unlink()
    assert "is gone too" in start(lab, "custom", "run", *longer).is_refused()


def test_a_run_killed_between_its_first_two_checkpoints_starts_over(lab):
    assert start(lab, "custom", "run", *OVERRIDES, AT="7:0:group-SIGKILL").wait() < 0
    (lab / "run/checkpoints/last.ckpt").unlink(missing_ok=True)
    record = read_json(lab / "run/run.json") | {"has_checkpoint": False}
    (lab / "run/run.json").write_text(json.dumps(record))
    assert train(lab, "custom", "run", *OVERRIDES) == train(lab, "custom", "whole", *OVERRIDES)


def test_a_run_that_lost_its_best_checkpoint_chooses_another(lab):
    options = (*OVERRIDES, "checkpoint.mode=max")  # so that no later epoch is better
    assert start(lab, "custom", "run", *options, AT="10:0:SIGTERM").wait() == 143
    (lab / "run/checkpoints/best.ckpt").unlink()
    assert "chosen anew" in start(lab, "custom", "run", *options).succeeds()


def test_a_run_does_not_go_on_with_another_tokenizer(tmp_path):
    options = (f"model.name={tiny.encoder(tmp_path / 'model')}", "extend=true")
    train(tmp_path, "text_classification", "run", *options, "trainer.max_steps=1")
    file = tmp_path / "model/tokenizer.json"
    file.write_text(file.read_text().replace('"parcel"', '"lecrap"'))
    longer = start(tmp_path, "text_classification", "run", *options, "trainer.max_steps=2")
    assert "tokenizer.json" in longer.is_refused()
