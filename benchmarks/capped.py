"""Runs a command on one core, and kills it if it takes too much memory or time. Linux only."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from common import ENVIRONMENT

CAP_GB = 1.5
#: The limit counts CPU time, so that a busy machine does not fail a command.
CAP_CPU_SECONDS = 90
POLL_SECONDS = 0.05


class Outcome(NamedTuple):
    seconds: float
    cpu_seconds: float
    #: The peak of resident memory in the largest process, mapped files included.
    gigabytes: float
    cap: float
    cpu_cap: float
    exit_code: int
    output: str

    @property
    def excess(self) -> str | None:
        """Names the limit that the command passed, if it passed one."""
        if self.gigabytes > self.cap:
            return f"over {self.cap} GB"
        if self.cpu_seconds >= self.cpu_cap:
            return f"over {self.cpu_cap} CPU seconds"
        return None


def run_capped(
    folder: Path, *arguments: object, cap: float = CAP_GB, cpu_cap: float = CAP_CPU_SECONDS
) -> Outcome:
    """Runs Python with these arguments, under a cap in GB and one in CPU seconds.

    Linux starts a child's peak at that of its parent, so the caller must itself stay small.
    """
    core = max(os.sched_getaffinity(0))
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env=ENVIRONMENT | {"HF_HUB_OFFLINE": "1"},
            stdout=log,
            stderr=log,
            preexec_fn=lambda: os.sched_setaffinity(0, {core}),
        )
        seen = _watch(psutil.Process(child.pid), cap, cpu_cap)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        # The kernel's own count also has the peaks that fell between two looks.
        peak = max(seen, usage.ru_maxrss / 2**20)
        log.seek(0)
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Outcome(seconds, cpu_seconds, peak, cap, cpu_cap, child.returncode, log.read())


def _watch(child: psutil.Process, cap: float, cpu_cap: float) -> float:
    """Waits until the child ends or passes a limit, and gives the most GB that it saw."""
    peak = 0.0
    while child.status() != psutil.STATUS_ZOMBIE:
        family = [child, *child.children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss / 2**30)
        times = child.cpu_times()
        if peak > cap or times.user + times.system > cpu_cap:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            break
        time.sleep(POLL_SECONDS)
    return peak
