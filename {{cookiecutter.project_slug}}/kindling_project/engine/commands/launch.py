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
from typing import Any, NamedTuple

from ..errors import UserError
from ..runs import devices, launchers, naming
from ..runs.config import Config
from ..runs.raw_config import RawConfig
from ..signals import STOP_SIGNALS, Stopped, handling
from . import overrides, process


class Job(NamedTuple):
    """A command's function. It goes by name, since a new process cannot import __main__."""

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
    """The exit status. With `isolate`, even one process is a child, so its crash is contained."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        launched = job.on_devices and launchers.adopt_launcher()
        count = devices.settle(config["trainer"], launched) if job.on_devices else 1
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    if launched or (count == 1 and not isolate):
        status = _rank(job, config, launched)
    else:
        status = _supervise(job, config, count)
    if status - 128 in STOP_SIGNALS:
        # A launcher such as submitit has a handler of its own, which requeues the job.
        handler = signal.getsignal(status - 128)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(status - 128, None)
        sys.exit(status)
    return status


def _supervise(job: Job, config: RawConfig, count: int) -> int:
    # Forked ranks share the imports, which take seconds. CUDA does not survive a fork.
    fork = sys.platform == "linux" and config["trainer"]["accelerator"] == "cpu"
    method = multiprocessing.get_start_method(allow_none=True)
    context: Any = multiprocessing.get_context("fork" if fork and method != "spawn" else "spawn")
    if fork:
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
        # A rank that was killed comes first, since the others fail when it is gone.
        ended = [(child.exitcode, rank) for rank, child in enumerate(children) if child.exitcode]
        first, failed = min(ended, default=(0, 0))
        for child in children:
            child.join(30 if first - 128 in STOP_SIGNALS else 0)  # rank 0 may still be writing
            child.kill()
            child.join()
    if first < 0:
        message = f"Rank {failed} was ended by {signal.Signals(-first).name}."
        print(f"Error: {message}", file=sys.stderr)
        if -first not in STOP_SIGNALS and (folder := naming.folder_of_job(config)):
            folder.record_failure(failed, message, overrule=True)
    return first if first >= 0 else 128 - first


def _child(
    job: Job, config: RawConfig, rank: int, count: int, port: int, method: str | None
) -> None:
    parent: Any = multiprocessing.parent_process()

    def follow_parent() -> None:
        while os.getppid() == parent.pid and parent.is_alive():
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    multiprocessing.set_start_method(method, force=True)  # loaders would inherit "spawn"
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    launchers.place(rank, count, 0, count)
    sys.exit(_rank(job, config, count > 1))


def _rank(job: Job, config: RawConfig, distributed: bool) -> int:
    rank = int(os.environ["RANK"]) if distributed else 0
    status = 1
    sys.argv[1:] = map(overrides.without_secrets, sys.argv[1:])  # W&B records the command line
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
        time.sleep(3 if rank else 0)  # rank 0 most likely meets it too, and says it once
        print(f"Error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception:
        traceback.print_exc()
    if distributed:  # an orderly end could wait for ever on ranks that are inside a collective
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status
