"""Implements export.py, which writes a run's model for use outside this project."""

from pathlib import Path

from ..exports import exporting
from ..runs.raw_config import RawConfig
from ..terminal import say


def export(config: RawConfig) -> None:
    output = Path(config["output"]).expanduser()
    format, difference = exporting.export(config["run_dir"], output, config["format"], config)
    say(f"Wrote {output} ({format}). Its outputs are within {difference:.1g} of the checkpoint's.")
