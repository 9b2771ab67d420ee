"""Times one side's training steps, while the other sides of its group wait for their turn."""

import json
import os
import signal
import time
from pathlib import Path
from typing import Any

import lightning
import torch
from filelock import FileLock


class Turn:
    """Reads its plan from the environment, where gpu.py has put it.

    A side that compiles may warm up before its turn, so that all such sides compile side by side.
    """

    def __init__(self) -> None:
        self.plan = json.loads(os.environ["BENCH_TURN"])
        self.folder = Path(self.plan["folder"])
        self.lock = FileLock(self.folder / "turn.lock")
        self.step = 0
        if not self.plan["warms_up_early"]:
            self._wait()
        self.began = time.perf_counter()

    def _wait(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        (self.folder / f"{self.plan['number']}.ready").touch()
        while not (self.folder / "go").exists():
            time.sleep(0.1)
        self.lock.acquire()

    def step_ends(self) -> None:
        """After the warm-up, some steps use up the batches that the loader has made ahead."""
        self.step += 1
        warm, drained, timed = self.plan["steps"]
        if self.step == warm:
            self.warm_up = now() - self.began
            if self.plan["warms_up_early"]:
                self._wait()
        if self.step == warm + drained:
            self.began = now()
        if self.step == warm + drained + timed:
            report(milliseconds=(now() - self.began) / timed * 1000, warm_up=self.warm_up)
            os.killpg(0, signal.SIGKILL)  # This also ends the loader's workers.


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def report(**figures: float) -> None:
    peak = torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_initialized() else 0
    print("\nRESULT", json.dumps(figures | {"gigabytes": peak}), flush=True)


class TurnCallback(lightning.Callback):
    def setup(self, *_: Any, **__: Any) -> None:
        self.turn = Turn()

    def on_train_batch_end(self, *_: Any) -> None:
        self.turn.step_ends()
