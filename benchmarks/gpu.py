"""Times Kindling beside its peers on one GPU: python benchmarks/gpu.py [WORK...]

It needs no network. It goes on after a failure, and prints one table.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from common import HERE, PROJECT, header, row
from gpu_works import COMMANDS, COMPILED, STEPS, Command

#: The seconds after which a side that is not ready, or a group that has not ended, is given up.
WARM_UP_LIMIT, GROUP_LIMIT = 240, 480
#: Steps are timed in forks of one process, which has imported these.
PRELOADED = ["gpu_inputs", "lightning", "datasets", "kindling_project.engine.run"]
SERVER = multiprocessing.get_context("forkserver")
#: This runs a script, and then prints its peak of GPU memory.
WITH_PEAK = """
import atexit, os, runpy, sys
peak = lambda cuda: cuda.max_memory_allocated() / 2**30 if cuda.is_initialized() else 0
atexit.register(lambda: print('\\nRESULT {"gigabytes": %f}' % peak(sys.modules["torch"].cuda)))
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""

#: A work, a side, and either its figures or the last line of its error.
Result = tuple[str, str, dict[str, float] | str]


def _make_input(name: str, toy: bool) -> None:
    import gpu_inputs

    gpu_inputs.make(name, Path(), toy)


def make_inputs(names: set[str], toy: bool) -> None:
    missing = [name for name in names if not Path(name).exists()]
    makers = [SERVER.Process(target=_make_input, args=(name, toy)) for name in missing]
    for maker in makers:
        maker.start()
    for maker in makers:
        maker.join()


def _run_side(command: Command, log: Path, plan: dict[str, Any]) -> None:
    os.setsid()
    os.environ["BENCH_TURN"] = json.dumps(plan)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


def time_steps(works: list[str], is_wanted: Callable[[str], bool], toy: bool) -> Iterator[Result]:
    """Starts all sides of a group's works, and lets them take turns once all are ready."""
    make_inputs({name for work in works for name in STEPS[work].inputs}, toy)
    folder = Path(tempfile.mkdtemp(dir="."))
    sides = [(work, side) for work in works for side in STEPS[work].sides if is_wanted(side)]
    processes = []
    for number, (work, side) in enumerate(sides):
        command = STEPS[work].sides[side]
        if command[0].endswith("train.py"):
            command = [*command, f"run_dir={folder}/run{number}", "logger=none"]
            command += ["+trainer.callbacks=[{_target_: gpu_turns.TurnCallback}]"]
        if toy:
            command = [re.sub(r"(batch|batch_size)=\d+$", r"\1=8", word) for word in command]
        plan = {
            "folder": str(folder),
            "number": number,
            "steps": (1, 1, 2) if toy else STEPS[work].steps,
            # One card cannot hold several large models at once.
            "warms_up_early": COMPILED in side and STEPS[work].group != "llama",
        }
        log = folder / f"{number}.log"
        processes.append(SERVER.Process(target=_run_side, args=(command, log, plan)))
        processes[-1].start()

    began = time.monotonic()
    while living := [number for number, each in enumerate(processes) if each.is_alive()]:
        late = [number for number in living if not (folder / f"{number}.ready").exists()]
        if not late:
            (folder / "go").touch()
        seconds = time.monotonic() - began
        for number in living if seconds > GROUP_LIMIT else late * (seconds > WARM_UP_LIMIT):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(processes[number].pid, signal.SIGKILL)  # type: ignore[arg-type]
        time.sleep(0.2)
    for number, (work, side) in enumerate(sides):
        yield work, side, _figures((folder / f"{number}.log").read_text())


def time_commands(
    works: list[str], is_wanted: Callable[[str], bool], toy: bool
) -> Iterator[Result]:
    make_inputs({"bert", "short", "unlabelled"}, toy)
    for work in works:
        for side in filter(is_wanted, COMMANDS[work]):
            began = time.perf_counter()
            command = [sys.executable, "-c", WITH_PEAK, *COMMANDS[work][side]]
            done = subprocess.run(command, capture_output=True, text=True)
            figures = _figures(done.stderr if done.returncode else done.stdout)
            if isinstance(figures, dict):
                figures["seconds"] = time.perf_counter() - began
            yield work, side, figures


def _figures(output: str) -> dict[str, float] | str:
    if found := re.search(r"^RESULT (.*)", output, re.MULTILINE):
        return json.loads(found[1])
    print(output[-3000:], file=sys.stderr)
    return (output.strip().splitlines() or ["It took too long."])[-1][:120]


def print_rows(results: Iterator[Result]) -> bool:
    """Returns whether all sides ran. A ratio is to the first side of the same work."""
    firsts: dict[str, float] = {}
    has_failed = False
    for work, side, found in results:
        if isinstance(found, str):
            has_failed = True
            row(work, side, f"FAILED: {found}", "", "", "")
            continue
        is_step = "milliseconds" in found
        taken = found["milliseconds" if is_step else "seconds"]
        row(
            work,
            side,
            f"{taken:.1f} {'ms' if is_step else 's'}",
            f"{taken / firsts.setdefault(work, taken):.2f}",
            f"{found['gigabytes']:.1f}",
            f"{found['warm_up']:.0f}" if is_step else "",
        )
    return not has_failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", help=", ".join([*STEPS, *COMMANDS]))
    parser.add_argument("--cpu", action="store_true", help="rehearses at toy size, without a GPU")
    parser.add_argument("--sides", default="", help="a pattern of the sides to run")
    options = parser.parse_args()
    works = options.works or [*STEPS, *COMMANDS]
    if unknown := set(works) - {*STEPS, *COMMANDS}:
        parser.error(f"{min(unknown)} is no work. See --help.")
    if "predict" in works and "train" not in works:
        parser.error("predict needs the work train too.")

    def is_wanted(side: str) -> bool:
        needs_gpu = re.search(f"{COMPILED}|Liger|graphs", side)
        return bool(re.search(options.sides, side)) and not (options.cpu and needs_gpu)

    paths = os.pathsep.join([str(HERE), str(PROJECT), os.environ.get("PYTHONPATH", "")])
    os.environ.update(PYTHONPATH=paths, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA must not start before a fork.
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    if not options.cpu and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To rehearse the benchmark without one, add --cpu.")
    SERVER.set_forkserver_preload(PRELOADED)
    header("Work", "Run by", "A step, or the command", "Times Kindling's", "Peak, GB", "Warm-up, s")
    outcomes = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for group in dict.fromkeys(STEPS[work].group for work in works if work in STEPS):
            own = [work for work in works if work in STEPS and STEPS[work].group == group]
            outcomes.append(print_rows(time_steps(own, is_wanted, options.cpu)))
        if whole := [work for work in COMMANDS if work in works]:
            outcomes.append(print_rows(time_commands(whole, is_wanted, options.cpu)))
    device = "the CPU" if options.cpu else torch.cuda.get_device_name()
    print(f"\nMeasured on {device}, with torch {torch.__version__}.")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
