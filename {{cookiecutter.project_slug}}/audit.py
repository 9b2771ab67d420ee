"""Lists the labels that a run, or a sweep of folds, disputes: python audit.py run_dir=DIR"""

from pathlib import Path

from kindling_project.engine.commands import cli
from kindling_project.engine.runs.config import Config


def audit(config: Config) -> None:
    from kindling_project.engine.errors import UserError, setting
    from kindling_project.engine.reports.disputes import find_disputes
    from kindling_project.engine.table_files import check_format, write_table
    from kindling_project.engine.terminal import say

    folder = Path(config["run_dir"]).expanduser()
    output = Path(config["output"] or folder / "disputed_labels.csv").expanduser()
    check_format(output)
    if output.exists():
        raise UserError(f"{output} exists, and may hold your corrections. Choose another output.")
    if (table := find_disputes(folder, config)) is not None:
        count = write_table(output, [table])
        say(f"Wrote {count:,} disputed labels to {output}, the surest first.")
        corrections = setting("data.corrections", output)
        say(f"Fill in `corrected` or `drop`, and train a new run with {corrections}")


if __name__ == "__main__":
    cli.main(audit, "audit")
