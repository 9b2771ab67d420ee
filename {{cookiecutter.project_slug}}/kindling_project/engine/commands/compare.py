"""Implements compare.py, which compares the runs in a folder."""

from ..reports import comparison
from ..runs.folder import folder_of_runs
from ..runs.raw_config import RawConfig


def compare(config: RawConfig) -> None:
    with folder_of_runs(config["run_dir"]) as folder:
        comparison.compare(folder)
