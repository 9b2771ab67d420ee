"""One output row for each input row: python predict.py run_dir=DIR input=PATH output=FILE"""

from pathlib import Path

from kindling_project.engine.commands import cli
from kindling_project.engine.runs.config import Config


def predict(config: Config) -> None:
    from kindling_project.engine import ranks
    from kindling_project.engine.runs.trained import TrainedModel
    from kindling_project.engine.table_files import write_table
    from kindling_project.engine.terminal import say, say_truncated, with_progress

    output = Path(config["output"]).expanduser()
    model = TrainedModel(config["run_dir"], config["trainer"], config["bfloat16"], config)
    batches = model.batches(config["input"], output)
    batches = with_progress(batches, config["trainer"]["enable_progress_bar"])
    write = getattr(model.task, "writers", {}).get(output.suffix.lower(), write_table)
    rows = write(output, batches) if ranks.rank() == 0 else len(list(batches))
    for note in model.notes:
        say(note)
    say(f"Wrote {output}. Rows: {rows:,}.")
    say_truncated(model.cut)
    if model.failed:
        say(f"Warning: no prediction for {model.failed:,}, such as row {model.first_failure}")


if __name__ == "__main__":
    cli.main(predict, "predict")
