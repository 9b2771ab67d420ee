"""Ranks the runs under a folder, with their spread over folds and seeds: compare.py run_dir=DIR"""

from pathlib import Path

from kindling_project.engine.commands import cli
from kindling_project.engine.runs.config import Config


def compare(config: Config) -> None:
    from kindling_project.engine.reports import comparison

    comparison.compare(Path(config["run_dir"]).expanduser())


if __name__ == "__main__":
    cli.main(compare, "compare", light=True)
