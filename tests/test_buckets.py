"""Runs, data and outputs in object storage. Each "machine" is a folder of its own."""

import os
import random
import shutil
import socket
import time
from pathlib import Path

import buckets
import pytest
from probes import OVERRIDES, batches, seen

from kindling_project.engine.remote.bucket import Bucket
from kindling_project.engine.remote.lease import Lease
from tests.harness import ROOT, Command, read_csv, read_history, read_json, same_weights, start

RUN = "gs://bucket/run"


def machine(lab, name):
    (lab / name).mkdir(exist_ok=True)
    shutil.copy(lab / "probes.py", lab / name)
    return lab / name


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def two_nodes(count=1):
    """The variables that a launcher gives each rank of two nodes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2 * count}
    shared |= {"LOCAL_WORLD_SIZE": count}
    ranks = [shared | {"RANK": n, "LOCAL_RANK": n % count} for n in range(2 * count)]
    return [{name: str(value) for name, value in rank.items()} for rank in ranks]


@pytest.fixture
def service(lab, monkeypatch):
    (lab / "service/bucket").mkdir(parents=True)
    monkeypatch.setenv("BUCKETS", str(lab / "service"))
    return lab / "service"


@pytest.fixture
def job(lab, service):
    def job(name, *settings, run=RUN, **variables):
        variables |= {"BUCKETS": str(service), "LOG": str(lab / "seen")}
        return start(machine(lab, name), "custom", run, *OVERRIDES, *settings, **variables)

    return job


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    shutil.copy(Path(__file__).with_name("probes.py"), folder)
    start(folder, "custom", "run", *OVERRIDES).succeeds()
    return folder / "run"


def assert_unbroken(run, unbroken):
    assert read_json(run / "run.json")["status"] == "finished"
    assert read_json(run / "metrics.json") == read_json(unbroken / "metrics.json")
    assert read_history(run) == read_history(unbroken)
    assert same_weights(run, unbroken) and same_weights(run, unbroken, "best")


def test_a_stopped_job_goes_on_from_an_empty_disk_and_back_on_its_old_one(
    lab, service, job, unbroken
):
    first = job("a", AT="4:0:SIGTERM")
    assert first.wait() == 143
    assert RUN in first.output.partition("repeat the command with")[2]
    assert read_json(service / "bucket/run/run.json")["status"] == "stopped"
    assert job("b", AT="11:0:SIGTERM").wait() == 143
    assert f"Report: {RUN}/report.html" in job("a").succeeds()
    assert batches(lab) == batches(unbroken.parent)
    assert_unbroken(service / "bucket/run", unbroken)


def test_training_outruns_a_slow_upload_and_a_kill_during_it_loses_nothing_whole(
    lab, service, job, unbroken
):
    assert job("a", AT="4:0:SIGTERM").wait() == 143
    (service / "slow").touch()
    second = job("a", "checkpoint.every_n_steps=1", AT="16:0:wait")
    wait_until((lab / "a/waiting").exists)
    assert (service / "uploading").exists()
    assert "Another job is running" in job("b").is_refused()
    second.kill()
    second.wait()
    (service / "slow").unlink()
    assert "Continuing from step 5 " in job("b").succeeds()
    assert_unbroken(service / "bucket/run", unbroken)


def test_progress_that_could_not_be_uploaded_is_kept_for_the_next_job(lab, service, job, unbroken):
    first = job("a", SLOW="0.1", AT="12:0:SIGTERM", PATIENCE="1")
    wait_until((lab / "seen.jsonl").exists)
    (service / "down").touch()
    assert "The latest progress is only in" in first.is_refused()
    assert "Check the address" in job("a").is_refused()
    (service / "down").unlink()
    job("a").succeeds()
    assert len(seen(lab)) == len(seen(unbroken.parent))
    assert_unbroken(service / "bucket/run", unbroken)


def test_nodes_with_their_own_disks_make_one_run(lab, service, job, unbroken):
    for order, status in (("9:1:SIGTERM", 143), ("", 0)):
        nodes = [job(f"node{n}{status}", AT=order, **own) for n, own in enumerate(two_nodes())]
        assert [node.wait() for node in nodes] == [status, status], nodes[0].output
    assert batches(lab) == batches(unbroken.parent)
    expected = read_json(unbroken / "metrics.json")
    assert read_json(service / "bucket/run/metrics.json") == pytest.approx(expected, abs=1e-4)


def test_every_command_takes_addresses(lab, service):
    def command(name, *arguments):
        return Command(machine(lab, name), name, *arguments, BUCKETS=str(service))

    (service / "bucket/data").mkdir()
    shutil.copy(ROOT / "samples/subscribers.csv", service / "bucket/data/rows [1].csv")
    data = "gs://bucket/data/rows [1].csv"
    tabular = ("+experiment=tabular", "trainer.max_epochs=1", "logger=none")
    sweep = ("--multirun", *tabular, "data.path=gs://bucket/data/*.csv", "seed=0,1")
    command("train", *sweep, "run_dir=gs://bucket/sweep").succeeds()
    assert list(service.glob("bucket/sweep/*.html"))
    run = "run_dir=gs://bucket/sweep/seed=1"
    (service / "downloads").unlink()
    command("evaluate", run).succeeds()
    assert "last.ckpt" not in (service / "downloads").read_text()
    assert read_json(service / "bucket/sweep/seed=1/evaluation.json")["test/rows"] > 0
    for _ in range(2):
        command("predict", run, f"input={data}", "output=gs://bucket/out.csv").succeeds()
    assert len(read_csv(service / "bucket/out.csv")) == 400
    assert "not a file of predictions" in command("predict", run, f"output={data}").is_refused()
    command("export", run, "output=gs://bucket/model").succeeds()
    assert list(service.glob("bucket/model/*.onnx"))
    assert "not an empty folder" in command("export", run, "output=gs://bucket/model").is_refused()
    later = (*tabular, f"data.path={data}", "init_from=gs://bucket/sweep/seed=1", "run_dir=later")
    command("train", *later).succeeds()
    assert read_json(lab / "train/later/data_report.json")["init_from"] is not None
    assert "does not exist" in command("train", *tabular, "data.path=gs://bucket/no").is_refused()
    assert not list(lab.rglob("gs:"))


def test_an_object_cannot_be_written_outside_the_copy(service, monkeypatch):
    listed = {f"bucket/{name}": {"type": "file", "size": 1} for name in ("a", "../b", "c/../../d")}
    monkeypatch.setattr(buckets.FolderService, "find", lambda *_, **__: listed)
    assert list(Bucket("gs://bucket").listing()) == ["a"]


@pytest.mark.parametrize("seed", range(3))
def test_of_jobs_that_start_together_at_most_one_gets_the_lease(service, seed):
    from concurrent.futures import ThreadPoolExecutor

    def acquire(delay):
        time.sleep(delay)
        lease = Lease(Bucket("gs://bucket/run"))
        return lease if lease.acquire() else None

    generator = random.Random(seed)
    for _ in range(2):
        with ThreadPoolExecutor(6) as pool:
            delays = [generator.random() / 200 for _ in range(6)]
            [holder] = filter(None, pool.map(acquire, delays))
        holder.release()
    assert len(os.listdir(service / "bucket/run/.lease")) <= 2
