"""scripts/slurm.sbatch and the submitit launcher, against a real one-node SLURM on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from generating import follow_guide, generate
from probes import OVERRIDES, batches, seen
from test_launchers import free_port
from test_resume import wait_until

from tests import tiny
from tests.harness import QUIET, ROOT, read_json, same_weights, train
from tests.test_object_detection import MARKS, labelled

pytestmark = pytest.mark.slurm
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
"""
REQUEUES = 10
OPTIONS = ("+experiment=custom", *OVERRIDES, *QUIET, "model.dropout=0.3")


def call(*command, **options):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=60, check=True, **options
    )
    return done.stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def cluster():
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    host, ports = socket.gethostname().partition(".")[0], [free_port(), free_port()]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    munge = [
        f"--{name}={folder}/munge.{name.partition('-')[0]}"
        for name in ("socket", "key-file", "pid-file", "seed-file")
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", *munge])]
        try:
            wait_until((folder / "munge.socket").exists)
            daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
            time.sleep(2)
            wait_until(lambda: "idle" in call("sinfo", "-h"))
            yield
        finally:
            subprocess.run(["scancel", "--me", "--signal=KILL", "--full"], timeout=60)
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(30)
            shutil.rmtree(folder)


def submit(lab, *flags, slow="1", options=()):
    """The shipped script, less its GPUs."""
    script = (ROOT / "scripts/slurm.sbatch").read_text().replace("#SBATCH --gpus-per-node=4\n", "")
    (lab / "job.sbatch").write_text(script)
    (lab / "train.py").symlink_to(ROOT / "train.py")
    environment = os.environ | {"SLOW": slow, "PYTHONPATH": f"{lab}:{os.environ['PYTHONPATH']}"}
    flags = ("--parsable", "--ntasks-per-node=2", "--cpus-per-task=1", *flags)
    job = call("sbatch", *flags, "job.sbatch", *OPTIONS, *options, cwd=lab, env=environment)
    wait_until((lab / "seen.jsonl").exists, 120)
    return job


def check_finishes_as_if_unbroken(lab, pattern):
    wait_until(lambda: not call("squeue", "-h"), 400)
    [run] = lab.glob(pattern)
    record = read_json(run / "run.json")
    assert (record["status"], record["hardware"]["devices"]) == ("finished", 2)
    assert len(record["attempts"]) > 1
    train(lab, "custom", "whole", *OPTIONS[1:], "trainer.devices=2", LOG="whole")
    assert same_weights(run, lab / "whole")
    assert batches(lab) == batches(lab, "whole")  # no step was lost and run again


def test_near_the_time_limit_the_job_saves_requeues_and_continues(lab):
    job = submit(lab, slow="3")
    call("scontrol", "update", f"job={job}", "TimeLimit=3")  # the script asks for 180 s of warning
    wait_until(lambda: call("squeue", "-h", "-o%T") == "PENDING", 120)
    call("scontrol", "update", f"job={job}", "TimeLimit=60")
    check_finishes_as_if_unbroken(lab, "outputs/*")


def test_four_ranks_are_requeued_every_time(lab):
    job, signalled = submit(lab, "--ntasks-per-node=4", options=["trainer.max_epochs=20"]), set()
    for _ in range(REQUEUES):
        wait_until(lambda: seen(lab)[-1]["pid"] not in signalled, 180)
        call("scancel", "--signal=USR1", job)
        wait_until(lambda: call("squeue", "-h", "-o%T") in ("PENDING", ""), 120)
        assert call("squeue", "-h", "-o%T")
        signalled.update(entry["pid"] for entry in seen(lab))
    call("scancel", job)
    wait_until(lambda: not call("squeue", "-h"))
    steps = [entry["step"] for entry in seen(lab) if entry["rank"] == 0]
    assert steps == list(range(len(steps)))


def test_a_task_of_an_array_requeues_only_itself(lab):
    job = submit(lab, "--array=0-1", slow="2")
    wait_until(lambda: len({entry["pid"] for entry in seen(lab)}) == 4, 180)
    call("scancel", "--signal=USR1", f"{job}_1")  # the last task has the array's own job id
    wait_until(lambda: not call("squeue", "-h"), 400)
    records = [read_json(file) for file in lab.glob("outputs/*/run.json")]
    outcomes = sorted((record["status"], len(record["attempts"])) for record in records)
    assert outcomes == [("finished", 1), ("finished", 2)]


def test_on_preemption_the_job_saves_requeues_and_continues(lab):
    submit(lab)
    call("sbatch", "--partition=high", "--ntasks=4", "--wrap=sleep 1", cwd=lab)
    check_finishes_as_if_unbroken(lab, "outputs/*")


def test_scancel_saves_and_does_not_requeue(lab):
    job = submit(lab)
    call("scancel", job)
    wait_until(lambda: not call("squeue", "-h"))
    assert "JobState=CANCELLED" in call("scontrol", "show", "job", job)
    [run] = lab.glob("outputs/*")
    assert read_json(run / "run.json")["status"] == "stopped"
    assert (run / "checkpoints/last.ckpt").exists()


def test_the_submitit_launcher_requeues_a_trial(lab):
    launcher = ["hydra/launcher=slurm", "hydra.launcher.tasks_per_node=2"]
    launcher += ["hydra.launcher.gpus_per_node=null", "hydra.launcher.cpus_per_task=1"]
    environment = os.environ | {"SLOW": "1", "PYTHONPATH": f"{lab}:{os.environ['PYTHONPATH']}"}
    command = [
        sys.executable,
        ROOT / "train.py",
        "--multirun",
        *OPTIONS,
        *launcher,
        "run_dir=sweep",
    ]
    with subprocess.Popen(command, cwd=lab, env=environment) as sweep:
        try:
            wait_until((lab / "seen.jsonl").exists, 120)
            call("scancel", "--signal=USR2", call("squeue", "-h", "-o%i"))
            assert sweep.wait(400) == 0
        finally:
            sweep.kill()
    check_finishes_as_if_unbroken(lab, "sweep/trial")


def test_the_cluster_guide_through_a_preemption(tmp_path):
    project = generate(tmp_path, "tasks=object_detection")
    labelled(project / "labelled/first", "voc", MARKS * 5)
    labelled(project / "labelled/second", "yolo", MARKS * 5, 20)
    shutil.copytree(project / "labelled/first/images", project / "photos")
    (project / "timm").mkdir()
    tiny.image_model(project / "timm/resnet18.a1_in1k")
    script = (path := project / "scripts/slurm.sbatch").read_text()
    script = script.replace("#SBATCH --gpus-per-node=4\n", "").replace("node=4", "node=2")
    path.write_text(script.replace("task=8", "task=1"))
    with ThreadPoolExecutor() as pool:
        guide = pool.submit(follow_guide, project, "cluster")
        wait_until((project / "outputs/boxes/checkpoints/last.ckpt").exists, 180)
        call("sbatch", "--partition=high", "--ntasks=4", "--wrap=sleep 1", cwd=tmp_path)
        guide.result()
    record = read_json(project / "outputs/boxes/run.json")
    assert [own["hardware"]["devices"] for own in record["attempts"][1:]] == [2, 2]
    assert read_json(project / "outputs/boxes/metrics.json")["test/map_50"] > 0.5
    assert {box["label"] for box in read_json(project / "boxes.json")} == {"cat", "dog", "no"}
