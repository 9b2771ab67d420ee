"""Runs a job in one process for each device, and ends them all together.

Lightning's own launcher starts the other ranks late, reruns the whole command line in each (and so
a whole sweep), and leaves them behind if the first is killed. Here one small parent starts them.
"""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import UserError
from ..runs import devices, launchers, naming
from ..runs.config import Config
from ..runs.raw_config import RawConfig
from ..signals import STOP_SIGNALS, Stopped, handling
from . import overrides, process


class Job(NamedTuple):
    """A command's function. It is given by name, since a new process cannot import __main__."""

    #: A script's path, or a module's name.
    place: str
    function: str
    #: The file in configs/ that its config starts from.
    config_name: str
    #: Whether it runs in a process for each device, or in a single one.
    on_devices: bool

    def call(self, config: RawConfig) -> None:
        argument = Config.read(config) if self.config_name == "train" else config
        if os.path.isabs(self.place):
            runpy.run_path(self.place)[self.function](argument)
        else:
            getattr(importlib.import_module(self.place), self.function)(argument)


def run(job: Job, config: RawConfig, isolate: bool) -> int:
    """Runs the job, and returns its exit status.

    With `isolate`, even a single process runs as a child, so that its crash cannot end a sweep.
    """
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        launched = job.on_devices and launchers.adopt_launcher()
        count = devices.settle(config["trainer"], launched) if job.on_devices else 1
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    if launched or (count == 1 and not isolate):
        status = _run_rank(job, config, launched)
    else:
        status = supervise(job, config, count)
    signal_number = status - 128  # A process that a signal stops exits with 128 plus its number.
    if signal_number in STOP_SIGNALS:
        # A launcher such as submitit has a handler of its own, which requeues the job.
        handler = signal.getsignal(signal_number)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(signal_number, None)
        sys.exit(status)
    return status


def supervise(job: Job, config: RawConfig, count: int, may_fork: bool = True) -> int:
    """Starts `count` ranks, ends them all if one fails, and returns the job's exit status."""
    # Forked ranks share the imports, which take seconds. CUDA does not survive a fork.
    can_fork = may_fork and sys.platform == "linux" and config["trainer"]["accelerator"] == "cpu"
    method = multiprocessing.get_start_method(allow_none=True)
    rank_method = "fork" if can_fork and method != "spawn" else "spawn"
    context: Any = multiprocessing.get_context(rank_method)
    if can_fork:  # This does the slow imports once, for all ranks.
        from .. import run  # noqa: F401
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    children = [
        context.Process(target=_child, args=(job, config, rank, count, port, method))
        for rank in range(count)
    ]
    for child in children:
        child.start()

    def forward(number: int, frame: object) -> None:
        for child in children:
            if child.is_alive():
                os.kill(child.pid, number)

    with handling(forward):
        while any(child.is_alive() for child in children) and not any(c.exitcode for c in children):
            multiprocessing.connection.wait([c.sentinel for c in children if c.is_alive()], 0.5)
        # A rank that a signal killed has a negative exit code, so `min` picks it. It is the cause,
        # since the other ranks fail when it is gone.
        ended = [(child.exitcode, rank) for rank, child in enumerate(children) if child.exitcode]
        exit_code, failed_rank = min(ended, default=(0, 0))
        # After a stop signal, rank 0 may still be writing.
        grace_seconds = 30 if exit_code - 128 in STOP_SIGNALS else 0
        for child in children:
            child.join(grace_seconds)
            child.kill()
            child.join()
    if exit_code >= 0:
        return exit_code
    killed_by = signal.Signals(-exit_code)
    message = f"Rank {failed_rank} was ended by {killed_by.name}."
    print(f"Error: {message}", file=sys.stderr)
    if killed_by not in STOP_SIGNALS and (folder := naming.folder_of_job(config)):
        folder.record_failure(failed_rank, message, overrule=True)
    return 128 + killed_by.value


def _child(
    job: Job, config: RawConfig, rank: int, count: int, port: int, method: str | None
) -> None:
    """Runs one rank in a child process. `method` is the parent's multiprocessing start method."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def exit_with_parent() -> None:
        while os.getppid() == parent.pid and parent.is_alive():
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    if rank == 0:  # multiprocessing has replaced the standard input, which a `breakpoint()` needs.
        with suppress(OSError):
            sys.stdin = open(0, closefd=False)  # noqa: SIM115
    # Without this, the DataLoader's workers would inherit "spawn" from a spawned rank.
    multiprocessing.set_start_method(method, force=True)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    launchers.place(rank, count, 0, count)
    sys.exit(_run_rank(job, config, count > 1))


def _run_rank(job: Job, config: RawConfig, distributed: bool) -> int:
    """Calls the job's function in this process, prints any error, and returns the exit status."""
    rank = int(os.environ["RANK"]) if distributed else 0
    status = 1
    sys.argv[1:] = map(overrides.without_secrets, sys.argv[1:])  # W&B records the command line.
    try:
        process.set_up(config.get("trainer", {}), rank, distributed)
        job.call(config)
        return 0
    except Stopped as stop:
        if rank == 0:
            print(stop, file=sys.stderr, flush=True)
        process.leave_together()
        return 128 + stop.signal
    except UserError as error:
        # Rank 0 most likely has the same error. The others wait, so that it is printed only once.
        time.sleep(3 if rank else 0)
        print(f"Error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception as error:
        traceback.print_exc()
        if type(error).__name__ == "OutOfMemoryError":  # This module must not import torch.
            print(f"Error: {_memory_advice(error)}", file=sys.stderr)
    if distributed:  # A normal exit could wait forever for ranks that are inside a collective.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


def _memory_advice(error: Exception) -> str:
    functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    if functions & {"validation_step", "test_step", "predict_batch"}:
        return (
            "The GPU ran out of memory while scoring or predicting. Set data.eval_batch_size to a "
            "small number, such as 8."
        )
    return (
        "The GPU ran out of memory. Set trainer.accumulate_grad_batches=auto, which splits each "
        "batch until it fits. If the weights alone are too large, use trainer=fsdp on several GPUs."
    )
