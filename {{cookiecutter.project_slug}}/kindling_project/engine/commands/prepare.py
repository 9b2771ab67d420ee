"""Implements prepare.py, which fills the cache and writes the data report, without training."""

from ..reports.data import report_data
from ..runs import build
from ..runs.ancestry import earlier_splits
from ..runs.claim import claim, find_run
from ..runs.config import Config
from ..terminal import say


def prepare(config: Config) -> None:
    build.check(config)
    run = find_run(config)
    datamodule = build.set_up(build.build_datamodule(config, earlier_splits(config, run)))
    with claim(run, config, datamodule.data, status="prepared"):
        loader = None if config.data.streaming else datamodule.train_dataloader()
        report_data(datamodule.data, run.path, config.export_splits, loader)
        say(f"Report: {run.path / 'data_report.html'}")
