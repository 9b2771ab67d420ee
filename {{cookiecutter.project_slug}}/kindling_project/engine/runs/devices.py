"""Chooses the accelerator and the number of processes, from the launcher or else the config."""

import os
from typing import TYPE_CHECKING

from ..errors import UserError, check_choice
from .raw_config import RawConfig

if TYPE_CHECKING:
    import torch

ACCELERATORS = ("auto", "cpu", "gpu", "cuda", "mps")


def settle(trainer: RawConfig, launched: bool) -> int:
    """Fills in `accelerator`, `devices` and `num_nodes`, and returns the processes per node."""
    import torch

    check_choice("trainer.accelerator", trainer["accelerator"], ACCELERATORS)
    gpus = torch.cuda.device_count()
    accelerator = trainer["accelerator"] = _choose_accelerator(trainer["accelerator"], gpus)
    usable_gpus = gpus if accelerator == "cuda" else 0
    devices, nodes = trainer["devices"], trainer["num_nodes"]
    requested = _requested_count(devices)
    if launched or "TORCHELASTIC_RUN_ID" in os.environ:
        count = _processes_per_node(requested, nodes, usable_gpus)
        node_count, remainder = divmod(int(os.environ["WORLD_SIZE"]), count)
        if remainder or requested not in (None, count) or nodes not in ("auto", node_count):
            raise UserError(
                f"The launcher started {os.environ['WORLD_SIZE']} processes, {count} on this node, "
                f"but trainer.devices={devices} and trainer.num_nodes={nodes}. Leave both at auto, "
                "and give every node the same number of processes."
            )
    else:
        count = requested or max(1, usable_gpus)
        node_count = 1
        if nodes not in ("auto", 1):
            raise UserError(f"trainer.num_nodes={nodes} needs srun or torchrun to start the nodes.")
    needed = max(devices) + 1 if isinstance(devices, list) else count
    available = gpus if accelerator == "cuda" else 1
    if accelerator != "cpu" and needed > available:
        raise UserError(
            f"{needed} GPUs are needed on this node, and {available} are visible. Ask for fewer, "
            "or set trainer.accelerator=cpu. In SLURM, use --gpus-per-node, not --gpus-per-task."
        )
    trainer["devices"] = devices if isinstance(devices, list) else count
    trainer["num_nodes"] = node_count
    return count


def _choose_accelerator(accelerator: str, gpus: int) -> str:
    """Turns `auto` and `gpu` into cpu, cuda or mps."""
    import torch

    if accelerator not in ("auto", "gpu"):
        return accelerator
    if gpus:
        return "cuda"
    if torch.mps.is_available():
        return "mps"
    return "cpu" if accelerator == "auto" else "cuda"


def _requested_count(devices: object) -> int | None:
    """Returns how many devices `trainer.devices` asks for, or None if it leaves that open."""
    if devices in ("auto", -1):
        return None
    if isinstance(devices, list) and devices:
        return len(devices)
    if isinstance(devices, int) and devices > 0:
        return devices
    raise UserError("trainer.devices must be auto, a number, or a list of GPUs such as [0,2].")


def _processes_per_node(requested: int | None, nodes: int | str, gpus: int) -> int:
    """Returns LOCAL_WORLD_SIZE, and sets those of torchrun's variables that the launcher left out.

    If LOCAL_WORLD_SIZE is not set, it is inferred from the config or from the number of GPUs.
    """
    environ = os.environ
    world_size = int(environ["WORLD_SIZE"])
    by_nodes = world_size // nodes if isinstance(nodes, int) else None
    by_gpus = gpus if gpus and world_size % gpus == 0 else None
    environ.setdefault("LOCAL_WORLD_SIZE", str(requested or by_nodes or by_gpus or world_size))
    count = int(environ["LOCAL_WORLD_SIZE"])
    rank = int(environ.get("NODE_RANK", 0)) * count + int(environ["LOCAL_RANK"])
    environ.setdefault("RANK", str(rank))
    environ.setdefault("GROUP_RANK", str(int(environ["RANK"]) // count))
    return count


def own_device(trainer: RawConfig) -> "torch.device":
    """Returns this process's device. `settle` must have filled in `trainer` before."""
    import torch

    if trainer["accelerator"] != "cuda":
        return torch.device(trainer["accelerator"])
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    devices = trainer["devices"]
    return torch.device("cuda", devices[local_rank] if isinstance(devices, list) else local_rank)
