"""All before training, with no GPU: downloads, checks, splits, the cache and the data report."""

from kindling_project.engine.commands import cli
from kindling_project.engine.runs.config import Config


def prepare(config: Config) -> None:
    from kindling_project.engine.reports.data import report_data
    from kindling_project.engine.runs import build
    from kindling_project.engine.runs.ancestry import earlier_splits
    from kindling_project.engine.runs.claim import claim, find_run
    from kindling_project.engine.terminal import say

    build.check(config)
    run = find_run(config)
    data = build.datamodule(config, earlier=earlier_splits(config, run))
    with claim(run, config, data, status="prepared"):
        report_data(data, run.path, config["export_splits"], time_loader=True)
        say(f"Report: {run.path / 'data_report.html'}")


if __name__ == "__main__":
    cli.main(prepare, "train", on_devices=False)
