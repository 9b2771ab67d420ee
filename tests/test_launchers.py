"""torchrun, SLURM's variables and sweeps. test_slurm.py has the real scheduler."""

import os
import signal
import socket
import subprocess
import sys
import time

import joblib
import pytest
from probes import OVERRIDES, seen

from kindling_project.engine import ranks
from kindling_project.engine.commands.network import interface_towards
from kindling_project.engine.runs import devices, launchers
from tests.harness import QUIET, ROOT, TIME_LIMIT, Command, read_json, start, train


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def test_two_torchrun_agents_with_their_own_caches_make_one_run(lab):
    port, agents = free_port(), []
    for node in range(2):
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            f"--node-rank={node}",
        ]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", ROOT / "train.py"]
        arguments = ["+experiment=custom", *OVERRIDES, *QUIET, f"data.cache_dir=cache{node}"]
        environment = os.environ | {"PYTHONPATH": f"{lab}{os.pathsep}{os.environ['PYTHONPATH']}"}
        agents.append(subprocess.Popen([*launcher, *arguments], cwd=lab, env=environment))
    try:
        assert [agent.wait(TIME_LIMIT) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    [run] = (lab / "outputs").iterdir()
    assert read_json(run / "run.json")["hardware"]["num_nodes"] == 2
    assert read_json(run / "metrics.json") == pytest.approx(
        train(lab, "custom", "one", *OVERRIDES), abs=1e-5
    )


def srun(lab, *arguments, tasks=2, **step):
    step |= {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0", "SLURM_NTASKS": str(tasks)}
    step |= {
        "SLURM_STEP_TASKS_PER_NODE": str(tasks),
        "SLURM_NODEID": "0",
        "MASTER_PORT": free_port(),
    }
    options = ("+experiment=custom", *OVERRIDES, *QUIET, *arguments)
    return [Command(lab, "train", *options, SLURM_LOCALID=str(n), **step) for n in range(tasks)]


def test_a_requeued_slurm_job_finds_its_folder(lab):
    for _ in range(2):
        outputs = [task.succeeds() for task in srun(lab)]
    assert "finished already" in outputs[0]
    assert outputs[1] == ""
    assert len(list((lab / "outputs").iterdir())) == 1
    assert {entry["rank"] for entry in seen(lab)} == {0, 1}


def test_a_sweep_runs_every_trial_under_a_launcher(lab):
    outputs = [task.succeeds() for task in srun(lab, "seed=0,1", "run_dir=sweep", "--multirun")]
    assert len(list(lab.glob("sweep/*/metrics.json"))) == 2
    assert ["Comparison" in output for output in outputs] == [True, False]


def test_a_mismatch_with_the_launcher_is_refused(lab):
    for task in srun(lab, "trainer.devices=4"):
        assert "started 2 processes" in task.is_refused()
    alone = Command(lab, "train", "+experiment=custom", "trainer.num_nodes=2")
    assert "needs srun or torchrun" in alone.is_refused()


def test_a_sweep_on_two_devices_goes_past_a_failure_and_skips_what_is_finished(lab):
    arguments = (
        "-m",
        "+experiment=custom",
        *OVERRIDES,
        *QUIET,
        "trainer.devices=2",
        "optimizer.lr=0.01,1e30,0.02",
    )
    assert "these trials failed" in Command(lab, "train", *arguments).is_refused()
    [sweep] = (lab / "outputs").iterdir()
    statuses = {run.parent.name: read_json(run)["status"] for run in sweep.glob("*/run.json")}
    assert statuses == {
        "optimizer.lr=0.01": "finished",
        "optimizer.lr=1e+30": "failed",
        "optimizer.lr=0.02": "finished",
    }
    assert Command(lab, "train", *arguments).is_refused().count("finished already") == 2


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[07-09,12],big3", "gpu07"), ("a1,b[2-3]", "a1"), ("r[1-2]n[03,05]", "r1n03")],
)
def test_ranks_and_the_first_node_come_from_slurm(monkeypatch, nodes, first):
    step = {"JOB_ID": "9", "STEP_ID": "0", "STEP_NUM_TASKS": "8", "STEP_TASKS_PER_NODE": "4(x2)"}
    step |= {"STEP_NODELIST": nodes, "NODEID": "1", "LOCALID": "2"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{key}": value for key, value in step.items()})
    assert launchers.adopt_launcher()
    assert [os.environ[key] for key in ("MASTER_ADDR", "RANK", "WORLD_SIZE")] == [first, "6", "8"]


def test_all_ranks_keep_the_status_of_a_stop_when_srun_ends_the_step(lab):
    tasks = [task.process for task in srun(lab, tasks=4, AT="3:2:SIGUSR1")]
    while all(task.is_alive() for task in tasks):
        time.sleep(0.001)
    for task in tasks:  # as srun does at the first exit
        task.terminate()
    for task in tasks:
        task.join(TIME_LIMIT)
    assert [task.exitcode for task in tasks] == [128 + signal.SIGUSR1] * 4


SHELL = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 8, "SLURM_PTY_PORT": 1}
MPI = {"SIZE": 4, "RANK": 3, "LOCAL_SIZE": 2, "LOCAL_RANK": 1}


@pytest.mark.parametrize(
    ("variables", "asked", "expected"),
    [
        (SHELL, "auto", (None, 1, 1)),
        ({"RANK": 1, "WORLD_SIZE": 4}, "auto", ("1", 1, 4)),
        ({"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 4}, "auto", ("1", 4, 1)),
        ({"NODE_RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 4}, 2, ("3", 2, 2)),
        ({f"OMPI_COMM_WORLD_{name}": n for name, n in MPI.items()}, "auto", ("3", 2, 2)),
    ],
)
def test_the_layout_comes_from_any_launchers_variables(monkeypatch, variables, asked, expected):
    environment = {name: str(value) for name, value in variables.items()}
    monkeypatch.setattr(os, "environ", environment | {"MASTER_ADDR": "127.0.0.1"})
    trainer = {"accelerator": "cpu", "devices": asked, "num_nodes": "auto"}
    devices.settle(trainer, launchers.adopt_launcher())
    assert (os.environ.get("RANK"), trainer["devices"], trainer["num_nodes"]) == expected


def test_pods_with_only_a_rank_and_a_world_size_make_one_run(lab):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for pod in [start(lab, "custom", "run", *OVERRIDES, RANK=rank, **job) for rank in "01"]:
        pod.succeeds()
    assert {entry["rank"] for entry in seen(lab)} == {0, 1}


def test_a_torchrun_restart_continues_its_run(lab):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = os.environ | {"PYTHONPATH": f"{lab}{os.pathsep}{os.environ['PYTHONPATH']}"}
    command = [*launcher, ROOT / "train.py", "+experiment=custom", *OVERRIDES, *QUIET]
    environment["AT"] = "9:1:die-once"
    subprocess.run(command, cwd=lab, env=environment, timeout=TIME_LIMIT, check=True)
    [run] = (lab / "outputs").iterdir()
    record = read_json(run / "run.json")
    assert (record["status"], len(record["attempts"])) == ("finished", 2)
    assert [entry["step"] for entry in seen(lab)].count(0) == 2


@pytest.mark.parametrize(
    ("action", "message"),
    [("wait", "wait for rank 1."), ("SIGSTOP", "wait for rank 1."), ("SIGKILL", "by SIGKILL")],
)
def test_the_record_names_a_rank_that_is_stuck_or_killed(lab, action, message):
    options = ("+experiment=custom", *OVERRIDES, *QUIET, "trainer.devices=2", "stuck_minutes=0.07")
    assert Command(lab, "train", *options, AT=f"4:1:{action}").wait() in (1, 137)
    [record] = map(read_json, lab.glob("outputs/*/run.json"))
    assert (record["status"], record["error"]["rank"]) == ("failed", 1)
    assert message in record["error"]["message"]


def test_an_ordinary_module_has_the_same_scores_on_any_layout(lab):
    options = (*OVERRIDES, "task._target_=probes.Ordinary", "~task.compile")
    options += ("~task.activation_checkpointing",)
    layout = ("trainer.devices=2", "trainer.accumulate_grad_batches=3")
    assert train(lab, "custom", "two", *options, *layout) == pytest.approx(
        train(lab, "custom", "one", *options), abs=1e-5
    )


def test_cores_follow_a_containers_quota(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 6)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert (ranks.cores(), ranks.cores(shared=False)) == (3, 6)


def test_the_interface_is_the_one_with_the_route(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", free_port())
    assert interface_towards("127.0.0.1").startswith("lo")
