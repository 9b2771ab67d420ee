"""Implements predict.py, which writes a run's predictions for new rows."""

from .. import ranks
from ..files import local_path
from ..remote.outputs import output_file
from ..runs.predicted_files import with_files_written
from ..runs.raw_config import RawConfig
from ..runs.trained import TrainedModel
from ..table_files import write_table
from ..terminal import say, say_truncated, with_progress


def predict(config: RawConfig) -> None:
    model = TrainedModel(
        config["run_dir"],
        config["trainer"],
        config["bfloat16"],
        config,
        checkpoint=config["checkpoint"],
    )
    with output_file(config["output"], writes=ranks.rank() == 0) as output:
        batches = model.batches(config["input"], output)
        batches = with_progress(batches, config["trainer"]["enable_progress_bar"])
        if (suffixes := getattr(model.task, "file_columns", {})) and ranks.rank() == 0:
            local_path("output", config["output"])  # A bucket would get the table alone.
            batches = with_files_written(batches, output, suffixes)
        write = getattr(model.task, "writers", {}).get(output.suffix.lower(), write_table)
        # The other ranks get no rows, but must do their part of the work.
        rows = write(output, batches) if ranks.rank() == 0 else len(list(batches))
    for note in model.notes:
        say(note)
    say(f"Wrote {config['output']}. Rows: {rows:,}.")
    say_truncated(model.truncated)
    if model.failed:
        say(f"Warning: no prediction for {model.failed:,}, such as row {model.first_failure}")
