"""All before training, with no GPU: downloads, checks, splits, the cache and the data report."""

from kindling_project.runs import cli


def prepare(config: cli.Config) -> None:
    from kindling_project.data.export import export_splits
    from kindling_project.reports.data import report_data
    from kindling_project.reports.terminal import say
    from kindling_project.runs import build
    from kindling_project.runs.folder import RunFolder

    build.check(config)
    data = build.datamodule(config)
    with RunFolder.hold(config, data.fingerprint, status="prepared") as run:
        report_data(data, run.path, time_loader=True)
        if config["export_splits"]:
            export_splits(data.prepared, run.path / "splits", config["export_splits"])
        say(f"Report: {run.path / 'data_report.html'}")


if __name__ == "__main__":
    cli.main(prepare, "train", on_devices=False)
