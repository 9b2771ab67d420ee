"""Hosts with their own disks and names, in network namespaces. Their run is in a bucket.

Each host's name resolves to 127.0.1.1, as on Debian and Ubuntu. A third namespace has the switch
and the S3 server. Nothing here is connected to the machine's own network.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from probes import OVERRIDES, batches
from servers import S3
from test_buckets import machine, unbroken, wait_until  # noqa: F401

from tests.harness import QUIET, ROOT, read_json, weights

pytestmark = pytest.mark.hosts
PREFIX = f"kindling{os.getpid()}"
#: With stuck_minutes=0.25, a job must have ended this long after its link has dropped.
SECONDS_TO_END = 60


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    names = [f"{PREFIX}-{name}" for name in ("switch", 0, 1)]
    try:
        for name in names:
            ip(f"netns add {name}")
            ip(f"-n {name} link set lo up")
        ip(f"-n {names[0]} link add bridge0 type bridge")
        ip(f"-n {names[0]} addr add 10.9.0.9/24 dev bridge0")
        ip(f"-n {names[0]} link set bridge0 up")
        for number, name in enumerate(names[1:]):
            ip(f"-n {names[0]} link add port{number} type veth peer name eth0 netns {name}")
            ip(f"-n {names[0]} link set port{number} master bridge0 up")
            ip(f"-n {name} addr add 10.9.0.{number + 1}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
        server = S3(tmp_path_factory.mktemp("s3"), "10.9.0.9", ("ip", "netns", "exec", names[0]))
        yield server
        server.stop()
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


class Host:
    """Runs the manifest's command, as a new pod with an empty disk would."""

    def __init__(self, lab, s3, number, nodes, *settings, **variables):
        self.folder = machine(lab, f"disk{len(list(lab.glob('disk*')))}")
        names = "".join(f"10.9.0.{n + 1} host{n}\n" for n in range(2) if n != number)
        first = "10.9.0.1 training-0.training\n"
        (self.folder / "hosts").write_text(
            f"127.0.0.1 localhost\n127.0.1.1 host{number}\n{names}{first}"
        )
        job = list(yaml.safe_load_all((ROOT / "scripts/kubernetes.yaml").read_text()))[1]
        command = shlex.join(job["spec"]["template"]["spec"]["containers"][0]["command"])
        changes = {"$(NODE)": number, "nnodes=2": f"nnodes={nodes}", "=gpu": "=1"}
        for old, new in (
            changes | {"/project/train.py": shlex.quote(str(ROOT / "train.py"))}
        ).items():
            command = command.replace(old, str(new))
        arguments = ("+experiment=custom", f"run_dir=s3://bucket/{lab.name}", *QUIET, *OVERRIDES)
        script = f"hostname host{number}; mount --bind hosts /etc/hosts; "
        script += f"exec {command} {shlex.join([*arguments, *settings])}"
        environment = os.environ | s3.variables | variables | {"LOG": str(lab / "seen")}
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        inside = ["ip", "netns", "exec", f"{PREFIX}-{number}", "unshare", "--uts", "--mount"]
        with (self.folder / "log").open("w") as log:
            options = {"cwd": self.folder, "env": environment, "stdout": log, "stderr": log}
            self.process = subprocess.Popen([*inside, "bash", "-ec", script], **options)

    @property
    def output(self):
        return (self.folder / "log").read_text()

    def wait(self, seconds=180):
        try:
            return self.process.wait(seconds)
        finally:
            self.process.terminate()


def assert_finishes(hosts, expected):
    for host in hosts:
        assert host.wait() == 0, host.output
    assert "Continuing from step" in hosts[0].output
    [run] = hosts[0].folder.glob(".cache/remote/training-*/[!.]*")
    assert read_json(run / "run.json")["status"] == "finished"
    torch.testing.assert_close(weights(run), weights(expected), atol=1e-5, rtol=0)


def has_reached(lab, step):
    lines = (lab / "seen.jsonl").read_text().splitlines() if (lab / "seen.jsonl").exists() else []
    return any(json.loads(line)["step"] >= step for line in lines[:-1])


def test_a_pre_empted_job_restarts_on_fewer_nodes(lab, s3, unbroken):  # noqa: F811
    hosts = [Host(lab, s3, number, 2, SLOW="0.3") for number in range(2)]
    wait_until(lambda: has_reached(lab, 4) or hosts[0].process.poll())
    hosts[1].process.send_signal(signal.SIGTERM)
    assert all(host.wait(SECONDS_TO_END) for host in hosts)
    assert "Stopped by SIGTERM, and saved" in hosts[0].output
    assert_finishes([Host(lab, s3, 0, 1)], unbroken)
    assert batches(lab) == batches(unbroken.parent)


def test_a_link_that_drops_for_a_moment_costs_nothing_and_for_good_ends_the_job(
    lab,
    s3,
    unbroken,  # noqa: F811
):
    hosts = [Host(lab, s3, number, 2, "stuck_minutes=0.25", SLOW="0.3") for number in range(2)]
    link = f"-n {PREFIX}-switch link set port1"
    wait_until(lambda: has_reached(lab, 2) or hosts[0].process.poll())
    ip(f"{link} down")
    time.sleep(3)
    ip(f"{link} up")
    wait_until(lambda: has_reached(lab, 10) or hosts[0].process.poll())
    ip(f"{link} down")
    try:
        for host in hosts:
            assert host.wait(SECONDS_TO_END) != 0
            assert "Nothing has moved for 0.25 minutes" in host.output
    finally:
        ip(f"{link} up")
    assert_finishes([Host(lab, s3, number, 2) for number in range(2)], unbroken)
