"""Implements audit.py, which lists the rows whose labels the model disputes."""

from .. import ranks
from ..errors import UserError, setting
from ..remote.outputs import output_file
from ..reports.disputes import find_disputes
from ..runs.folder import folder_of_runs
from ..runs.raw_config import RawConfig
from ..table_files import check_format, write_table
from ..terminal import say


def audit(config: RawConfig) -> None:
    name = config["output"] or f"{config['run_dir'].rstrip('/')}/disputed_labels.csv"
    with output_file(name, writes=ranks.rank() == 0) as output:
        check_format(output)
        if output.exists():
            raise UserError(f"{name} exists, and may hold your corrections. Choose another output.")
        with folder_of_runs(config["run_dir"], "best") as folder:
            table = find_disputes(folder, config)
        if table is None:
            return
        count = write_table(output, [table])
    say(f"Wrote {count:,} disputed labels to {name}, the most confident disputes first.")
    corrections = setting("data.corrections", name)
    say(f"Fill in `corrected` or `drop`, and train a new run with {corrections}")
