"""Builds the template project's objects in this process, from a command line's overrides."""

import sys
from pathlib import Path
from typing import Any

import hydra
from omegaconf import OmegaConf

PROJECT = Path(__file__).parents[1] / "{{cookiecutter.project_slug}}"
sys.path.insert(0, str(PROJECT))


def compose(experiment: str, *overrides: str) -> dict[str, Any]:
    OmegaConf.register_new_resolver("project", lambda path: str(PROJECT / path), replace=True)
    with hydra.initialize_config_dir(str(PROJECT / "configs"), version_base="1.3"):
        composed = hydra.compose("train", [f"experiment={experiment}", *overrides])
    config: Any = OmegaConf.to_container(composed, resolve=True)
    config["trainer"] |= {"accelerator": "cpu", "devices": 1, "num_nodes": 1}
    return config | {"experiment": experiment}
