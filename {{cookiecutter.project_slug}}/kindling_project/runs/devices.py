"""How many processes there are, and on what: from the launcher if there is one, else the config."""

import os
import re
from typing import Any

from ..errors import UserError, check_choice

ACCELERATORS = ("auto", "cpu", "gpu", "cuda", "mps")


def adopt_launcher() -> bool:
    """Whether torchrun or srun started this process as one of several.

    SLURM's variables are restated as torchrun's, so that all later code knows one kind.
    """
    environ = os.environ
    tasks = int(environ.get("SLURM_STEP_NUM_TASKS", environ.get("SLURM_NTASKS", 1)))
    in_step = int(environ.get("SLURM_STEP_ID", -1)) in range(1 << 31)  # not a batch or salloc shell
    if "LOCAL_RANK" not in environ and in_step and tasks > 1:
        layout = environ.get("SLURM_STEP_TASKS_PER_NODE", environ.get("SLURM_TASKS_PER_NODE", ""))
        if not (even := re.fullmatch(r"(\d+)(\(x\d+\))?", layout)):
            raise UserError(f"srun gave the nodes {layout} tasks. Use --ntasks-per-node.")
        nodes = environ.get("SLURM_STEP_NODELIST", environ.get("SLURM_NODELIST", "localhost"))
        # The first of a list such as gpu[07-09,12],big3
        first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
        address = "127.0.0.1" if int(even[1]) == tasks else first
        port = 10000 + (97 * int(environ["SLURM_JOB_ID"]) + int(environ["SLURM_STEP_ID"])) % 20000
        environ.setdefault("MASTER_ADDR", address)
        environ.setdefault("MASTER_PORT", str(port))
        # Ranks count node by node, whatever order SLURM dealt the tasks in.
        place(int(environ["SLURM_LOCALID"]), int(even[1]), int(environ["SLURM_NODEID"]), tasks)
    return "LOCAL_RANK" in environ and int(environ.get("WORLD_SIZE", 1)) > 1


def place(local_rank: int, local_size: int, node: int, world_size: int) -> None:
    values = {
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": node,
        "RANK": node * local_size + local_rank,
        "WORLD_SIZE": world_size,
    }
    os.environ.update({name: str(value) for name, value in values.items()})


def settle(trainer: dict[str, Any], launched: bool) -> int:
    """Fills in `accelerator`, `devices` and `num_nodes`, and returns the processes per node."""
    import torch

    check_choice("trainer.accelerator", trainer["accelerator"], ACCELERATORS)
    gpus = torch.cuda.device_count()
    if trainer["accelerator"] in ("auto", "gpu"):
        other = "cpu" if trainer["accelerator"] == "auto" else "cuda"
        trainer["accelerator"] = "cuda" if gpus else "mps" if torch.mps.is_available() else other
    devices, nodes = trainer["devices"], trainer["num_nodes"]
    if devices in ("auto", -1):
        asked = None
    elif isinstance(devices, list) or (isinstance(devices, int) and devices > 0):
        asked = len(devices) if isinstance(devices, list) else devices
    else:
        raise UserError("trainer.devices must be auto, a number, or a list of GPUs such as [0,2].")
    if launched or "TORCHELASTIC_RUN_ID" in os.environ:
        count = int(os.environ["LOCAL_WORLD_SIZE"])
        actual, uneven = divmod(int(os.environ["WORLD_SIZE"]), count)
        if uneven or asked not in (None, count) or nodes not in ("auto", actual):
            raise UserError(
                f"The launcher started {os.environ['WORLD_SIZE']} processes, {count} on this node, "
                f"but trainer.devices={devices} and trainer.num_nodes={nodes}. Leave both at auto, "
                "and give every node the same number."
            )
    else:
        count = asked or (max(1, gpus) if trainer["accelerator"] == "cuda" else 1)
        actual = 1
        if nodes not in ("auto", 1):
            raise UserError(f"trainer.num_nodes={nodes} needs srun or torchrun to start the nodes.")
    highest = max(devices) if isinstance(devices, list) else count - 1
    if highest >= {"cuda": gpus, "mps": 1}.get(trainer["accelerator"], highest + 1):
        raise UserError(
            f"{highest + 1} GPUs are needed on this node, and {gpus} are visible. Ask for fewer, "
            "or set trainer.accelerator=cpu. In SLURM, use --gpus-per-node, not --gpus-per-task."
        )
    trainer["devices"] = devices if isinstance(devices, list) else count
    trainer["num_nodes"] = actual
    return count


def own_device(trainer: dict[str, Any]) -> Any:
    """This process's torch.device, once `settle` has run."""
    import torch

    if trainer["accelerator"] != "cuda":
        return torch.device(trainer["accelerator"])
    local_rank, devices = int(os.environ.get("LOCAL_RANK", 0)), trainer["devices"]
    return torch.device("cuda", devices[local_rank] if isinstance(devices, list) else local_rank)
