"""A callback that times a run's training steps, as peers.py does the peers'."""

import time
from typing import Any

import lightning


class Clock(lightning.Callback):
    def on_train_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds = time.perf_counter() - self.start

    def on_train_end(self, *_: Any) -> None:
        print("RESULT", self.seconds, flush=True)


class FitClock(Clock):
    """It also counts what a task computes just before training."""

    def setup(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_train_start(self, *_: Any) -> None:
        pass
