"""Measures how fast training runs, and how long it waits for data, for the report."""

import time
from typing import TypedDict

from lightning import Callback, LightningModule, Trainer

from .. import ranks
from ..gpu.speed_ups import CudaGraphs
from ..runs.folder import RunFolder
from .loss import shard_of


class Pace(TypedDict):
    seconds: float
    rows_per_second: float
    #: The fraction of the time that the slowest rank waited for batches.
    waiting: float
    workers: int
    cores: int
    #: How often rank 0 replayed a CUDA graph in place of a forward and a backward pass.
    graph_replays: int


class RecordPace(Callback):
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.rows = 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.started = time.perf_counter()

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, index: int
    ) -> None:
        self.rows += shard_of(batch, index, trainer).rows

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        seconds = time.perf_counter() - self.started
        loader = trainer.train_dataloader
        assert loader is not None
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        pace = Pace(
            seconds=seconds,
            rows_per_second=ranks.all_sum(self.rows)[0] / seconds,
            waiting=max(ranks.gather(loader.waited), default=0) / seconds,
            workers=loader.num_workers,
            cores=ranks.cores(),
            graph_replays=sum(each.replays for each in callbacks if isinstance(each, CudaGraphs)),
        )
        ranks.on_rank_zero(lambda: self.run.update(pace=pace))
