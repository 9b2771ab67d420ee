"""Implements compare.py, which compares the runs in a folder."""

from pathlib import Path

from ..reports import comparison
from ..runs.raw_config import RawConfig


def compare(config: RawConfig) -> None:
    comparison.compare(Path(config["run_dir"]).expanduser())
