"""Finds out whether a launcher started this process as one of several.

The variables of SLURM, Open MPI and Kubernetes operators are translated into torchrun's, so that
the rest of the code needs to know only torchrun's.
"""

import os
import re

import psutil

from ..errors import UserError


def adopt_launcher() -> bool:
    """Sets torchrun's variables, and returns whether a launcher started several processes."""
    environ = os.environ
    if "LOCAL_RANK" not in environ:
        if _is_slurm_task():
            _adopt_slurm()
        elif "OMPI_COMM_WORLD_SIZE" in environ:
            _adopt_open_mpi()
        elif "RANK" in environ and "WORLD_SIZE" in environ:  # Kubernetes runs one in each pod.
            place(0, 1, int(environ["RANK"]), int(environ["WORLD_SIZE"]))
    if "LOCAL_RANK" not in environ or int(environ.get("WORLD_SIZE", 1)) == 1:
        return False
    if "MASTER_ADDR" not in environ:
        raise UserError(
            f"This is one of {environ['WORLD_SIZE']} processes, and MASTER_ADDR is not set. Set it "
            "to the address of the first node, or unset RANK and WORLD_SIZE to run alone."
        )
    environ.setdefault("MASTER_PORT", "29500")
    return True


def place(local_rank: int, local_size: int, node: int, world_size: int) -> None:
    """Sets torchrun's variables for this process."""
    values = {
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": node,
        "RANK": node * local_size + local_rank,
        "WORLD_SIZE": world_size,
    }
    os.environ.update({name: str(value) for name, value in values.items()})


def _slurm_tasks() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", os.environ.get("SLURM_NTASKS", 1)))


def _is_slurm_task() -> bool:
    """Says whether srun started this process as one of several tasks."""
    # A batch script and a shell from salloc have no step id, or one of the reserved high numbers.
    in_step = int(os.environ.get("SLURM_STEP_ID", -1)) in range(1 << 31)
    return in_step and _slurm_tasks() > 1 and not _is_typed_into_a_slurm_shell()


def _is_typed_into_a_slurm_shell() -> bool:
    """Detects the shell of `srun -n8 --pty bash`, whose other seven tasks never run this command.

    A step that is started from that shell inherits SLURM_PTY_PORT too. The difference is that its
    task has a script or a command among its arguments, while a bare shell has only flags.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        return all(argument.startswith("-") for argument in task.cmdline()[1:])
    except (KeyError, psutil.Error):
        return True


def _adopt_slurm() -> None:
    environ = os.environ
    tasks = _slurm_tasks()
    layout = environ.get("SLURM_STEP_TASKS_PER_NODE", environ.get("SLURM_TASKS_PER_NODE", ""))
    even_layout = re.fullmatch(r"(\d+)(\(x\d+\))?", layout)  # 4(x2) is 4 tasks on each of 2 nodes.
    if not even_layout:
        raise UserError(f"srun gave the nodes {layout} tasks. Use --ntasks-per-node.")
    tasks_per_node = int(even_layout[1])
    nodes = environ.get("SLURM_STEP_NODELIST", environ.get("SLURM_NODELIST", "localhost"))
    # This takes the first node of a list such as gpu[07-09,12],big3.
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    port = 10000 + (97 * int(environ["SLURM_JOB_ID"]) + int(environ["SLURM_STEP_ID"])) % 20000
    environ.setdefault("MASTER_ADDR", "127.0.0.1" if tasks_per_node == tasks else first)
    environ.setdefault("MASTER_PORT", str(port))
    # Ranks are numbered node by node, however SLURM has numbered the tasks.
    place(int(environ["SLURM_LOCALID"]), tasks_per_node, int(environ["SLURM_NODEID"]), tasks)


def _adopt_open_mpi() -> None:
    environ = os.environ
    for name in ("RANK", "LOCAL_RANK"):
        environ[name] = environ[f"OMPI_COMM_WORLD_{name}"]
    environ["WORLD_SIZE"] = environ["OMPI_COMM_WORLD_SIZE"]
    environ["LOCAL_WORLD_SIZE"] = environ["OMPI_COMM_WORLD_LOCAL_SIZE"]
    if environ["LOCAL_WORLD_SIZE"] == environ["WORLD_SIZE"]:
        environ.setdefault("MASTER_ADDR", "127.0.0.1")
