"""Ranks the runs under a folder, with their spread over folds and seeds: compare.py run_dir=DIR"""

from pathlib import Path

from kindling_project.runs import cli


def compare(config: cli.Config) -> None:
    from kindling_project.reports import comparison

    comparison.compare(Path(config["run_dir"]).expanduser())


if __name__ == "__main__":
    cli.main(compare, "compare", light=True)
