"""Implements export.py, which writes a run's model for use outside this project."""

from ..exports import exporting
from ..remote.outputs import output_folder
from ..runs.raw_config import RawConfig
from ..terminal import say


def export(config: RawConfig) -> None:
    output = config["output"]
    with output_folder(output) as folder:
        format, difference = exporting.export(config["run_dir"], folder, config["format"], config)
    say(f"Wrote {output} ({format}). Its outputs are within {difference:.1g} of the checkpoint's.")
