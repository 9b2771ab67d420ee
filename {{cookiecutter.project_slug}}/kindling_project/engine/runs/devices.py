"""How many processes there are, and on what: from the launcher if there is one, else the config."""

import os
from typing import Any

from ..errors import UserError, check_choice

ACCELERATORS = ("auto", "cpu", "gpu", "cuda", "mps")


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
        count = _processes_per_node(asked, nodes, gpus if trainer["accelerator"] == "cuda" else 0)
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


def _processes_per_node(asked: int | None, nodes: int | str, gpus: int) -> int:
    """Some launchers set no LOCAL_WORLD_SIZE, and then the config or the GPUs tell."""
    environ, world = os.environ, int(os.environ["WORLD_SIZE"])
    by_nodes = world // nodes if isinstance(nodes, int) else None
    by_gpus = gpus if gpus and world % gpus == 0 else None
    count = int(environ.setdefault("LOCAL_WORLD_SIZE", str(asked or by_nodes or by_gpus or world)))
    rank = int(environ.get("NODE_RANK", 0)) * count + int(environ["LOCAL_RANK"])
    environ.setdefault("GROUP_RANK", str(int(environ.setdefault("RANK", str(rank))) // count))
    return count


def own_device(trainer: dict[str, Any]) -> Any:
    """This process's torch.device, once `settle` has run."""
    import torch

    if trainer["accelerator"] != "cuda":
        return torch.device(trainer["accelerator"])
    local_rank, devices = int(os.environ.get("LOCAL_RANK", 0)), trainer["devices"]
    return torch.device("cuda", devices[local_rank] if isinstance(devices, list) else local_rank)
