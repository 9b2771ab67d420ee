"""Runs commands in fresh processes, in alternating rounds, and prints their figures as tables."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent.absolute()
TEMPLATE = HERE.parent / "{{cookiecutter.project_slug}}"
#: BENCH_PROJECT may name a generated project that has all tasks and the package kindling_project.
PROJECT = Path(os.environ.get("BENCH_PROJECT", TEMPLATE)).absolute()
ROUNDS = int(os.environ.get("ROUNDS", 2))
ENVIRONMENT = os.environ | {"PYTHONPATH": str(HERE), "CUDA_VISIBLE_DEVICES": ""}
sys.path.insert(0, str(PROJECT))


class Measured(NamedTuple):
    seconds: float
    #: The peak of resident memory in the largest process, mapped files included.
    gigabytes: float
    output: str


def python(folder: Path, *arguments: object) -> Measured:
    with tempfile.TemporaryFile("w+") as log:
        start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        if status:
            raise RuntimeError(f"{command} failed:\n{log.read()[-3000:]}")
        return Measured(seconds, usage.ru_maxrss / 2**20, log.read())


def script(folder: Path, name: str, *overrides: object) -> Measured:
    return python(folder, PROJECT / f"{name}.py", *overrides)


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def spread(values: Sequence[float], form: str = ".2f") -> str:
    return " to ".join(dict.fromkeys(format(end(values), form) for end in (min, max)))


def ratios(above: Sequence[float], below: Sequence[float]) -> str:
    """Within each round."""
    return spread([a / b for a, b in zip(above, below, strict=False)])
