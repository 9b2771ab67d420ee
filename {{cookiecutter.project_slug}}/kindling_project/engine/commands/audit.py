"""Implements audit.py, which lists the rows whose labels the model disputes."""

from pathlib import Path

from ..errors import UserError, setting
from ..reports.disputes import find_disputes
from ..runs.raw_config import RawConfig
from ..table_files import check_format, write_table
from ..terminal import say


def audit(config: RawConfig) -> None:
    folder = Path(config["run_dir"]).expanduser()
    output = Path(config["output"] or folder / "disputed_labels.csv").expanduser()
    check_format(output)
    if output.exists():
        raise UserError(f"{output} exists, and may hold your corrections. Choose another output.")
    table = find_disputes(folder, config)
    if table is not None:
        count = write_table(output, [table])
        say(f"Wrote {count:,} disputed labels to {output}, the most confident disputes first.")
        corrections = setting("data.corrections", output)
        say(f"Fill in `corrected` or `drop`, and train a new run with {corrections}")
