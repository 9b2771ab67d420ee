"""Implements prepare.py, which fills the cache and writes the data report, without training."""

from ..ordinary.datamodule import LoaderData
from ..reports.data import report_data, report_loaders
from ..runs import build
from ..runs.ancestry import earlier_splits
from ..runs.claim import claim, find_run
from ..runs.config import Config
from ..runs.folder import RunFolder
from ..terminal import say


def prepare(config: Config) -> None:
    config = build.check(config)
    with find_run(config) as run:
        _prepare_in(run, config)


def _prepare_in(run: RunFolder, config: Config) -> None:
    datamodule = build.set_up(build.build_datamodule(config, earlier_splits(config, run)))
    data = build.data_of(datamodule)
    with claim(run, config, data, status="prepared"):
        if isinstance(data, LoaderData):
            report_loaders(data, run.path, bool(config.init_from))
            return
        loader = None if config.data.streaming else datamodule.train_dataloader()
        report_data(data, run.path, config.export_splits, loader)
        say(f"Report: {run.name}/data_report.html")
