"""What a run records about how it was made, and what it must not."""

import datetime
import importlib.metadata
import os
import platform
import re
import subprocess
from contextlib import suppress
from typing import Any

import torch

from .config import ROOT, Config

LIBRARIES = ("torch", "lightning", "datasets", "transformers", "torchmetrics", "hydra-core")
SECRET = re.compile(r"(?i)(^|_)(token|secret|password|passwd|credentials|(api|access)_?key)$")
SECRET_VARIABLE = re.compile(
    r"(?i)secret|passw|credential|(^|_)(token|auth)(_|$)|(key|_pass|_pat)$"
)
#: The user and password in an address, and the value of a parameter that signs it.
IN_ADDRESS = re.compile(
    r"(?i)(?<=://)[^/@\s]+(?=@)|([?&][\w-]*(?:token|key|sig|signature|password)=)[^&\s]+"
)


def without_secrets(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: without_secrets(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, key) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if SECRET_VARIABLE.search(name) and len(secret) >= 8:
            value = value.replace(secret, "***")
    return "***" if SECRET.search(key) else IN_ADDRESS.sub(r"\1***", value)


def environment(config: Config) -> dict[str, Any]:
    commit = None
    with suppress(OSError):
        git = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(git, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    trainer = config["trainer"]
    hardware = {name: trainer[name] for name in ("accelerator", "devices", "num_nodes")}
    hardware["device"] = (
        torch.cuda.get_device_name() if trainer["accelerator"] == "cuda" else platform.machine()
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
