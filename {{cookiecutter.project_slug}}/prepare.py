"""All before training, with no GPU: downloads, checks, splits, the cache and the data report."""

from kindling_project.commands import cli
from kindling_project.runs.config import Config


def prepare(config: Config) -> None:
    from kindling_project.data.preparation.export import export_splits
    from kindling_project.reports.data import report_data
    from kindling_project.runs import build
    from kindling_project.runs.claim import claim
    from kindling_project.terminal import say

    build.check(config)
    data = build.datamodule(config)
    with claim(config, data.fingerprint, status="prepared") as run:
        report_data(data, run.path, time_loader=True)
        if config["export_splits"]:
            export_splits(data.prepared, run.path / "splits", config["export_splits"])
        say(f"Report: {run.path / 'data_report.html'}")


if __name__ == "__main__":
    cli.main(prepare, "train", on_devices=False)
