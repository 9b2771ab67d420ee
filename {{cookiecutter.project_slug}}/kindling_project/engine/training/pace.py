"""Measures how fast training runs, and how long it waits for data, for the report."""

import time
from typing import TypedDict

from lightning import Callback, LightningModule, Trainer

from .. import ranks
from ..batches.plan import BatchPlan
from ..runs.folder import RunFolder


class Pace(TypedDict):
    seconds: float
    rows_per_second: float
    #: The fraction of the time that the slowest rank waited for batches.
    waiting: float
    workers: int
    cores: int


class RecordPace(Callback):
    def __init__(self, run: RunFolder, batch_size: int) -> None:
        self.run = run
        self.batch_size = batch_size

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.first_step = trainer.global_step
        self.started = time.perf_counter()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        seconds = time.perf_counter() - self.started
        loader = trainer.train_dataloader
        assert loader is not None
        plan = loader.sampler
        rows_per_step: float = self.batch_size
        if isinstance(plan, BatchPlan):  # An epoch's last batch may be smaller.
            rows_per_step = plan.epoch_rows / plan.steps
        pace = Pace(
            seconds=seconds,
            rows_per_second=(trainer.global_step - self.first_step) * rows_per_step / seconds,
            waiting=max(ranks.gather(loader.waited), default=0) / seconds,
            workers=loader.num_workers,
            cores=ranks.cores(),
        )
        ranks.on_rank_zero(lambda: self.run.update(pace=pace))
