"""What a run records about how it was made."""

import datetime
import importlib.metadata
import platform
import subprocess
from contextlib import suppress

import torch

from .config import Section
from .raw_config import ROOT

LIBRARIES = ("torch", "lightning", "datasets", "transformers", "torchmetrics", "hydra-core")


def environment(trainer: Section) -> dict[str, object]:
    """Returns run.json's entries for the start time, git commit, library versions and hardware."""
    commit = None
    with suppress(OSError):
        git = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(git, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    hardware = {name: trainer.get(name) for name in ("accelerator", "devices", "num_nodes")}
    hardware["device"] = (
        torch.cuda.get_device_name() if trainer.get("accelerator") == "cuda" else platform.machine()
    )
    versions = {}
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "git_commit": commit or None,
        "versions": {"python": platform.python_version(), **versions},
        "hardware": hardware,
    }
