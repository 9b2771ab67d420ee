"""torchrun, SLURM's variables and sweeps. test_slurm.py has the real scheduler."""

import os
import socket
import subprocess
import sys

import pytest
from probes import OVERRIDES, seen

from kindling_project.runs import devices
from tests.harness import QUIET, ROOT, TIME_LIMIT, Command, read_json, train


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


def srun(lab, *arguments):
    step = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_NODEID": "0"}
    step |= {"SLURM_STEP_TASKS_PER_NODE": "2", "MASTER_PORT": free_port()}
    options = ("+experiment=custom", *OVERRIDES, *QUIET, *arguments)
    return [Command(lab, "train", *options, SLURM_LOCALID=n, SLURM_PROCID=n, **step) for n in "01"]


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
    assert devices.adopt_launcher()
    assert [os.environ[key] for key in ("MASTER_ADDR", "RANK", "WORLD_SIZE")] == [first, "6", "8"]
