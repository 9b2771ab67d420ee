"""Ends a job of several processes when a step is stuck, and names the rank that holds it up.

A stuck rank keeps all others waiting in a collective, so they cannot ask each other over the
network. Instead, each rank that has waited for a while notes its progress in the run's folder.
"""

import faulthandler
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from lightning import Callback, LightningModule, Trainer

from .. import ranks
from ..errors import UserError
from ..files import read_json, write_json
from ..runs.folder import RunFolder


class Watchdog(Callback):
    """Watches from a thread. It must be the first callback, as later ones wait for other ranks."""

    def __init__(self, run: RunFolder, minutes: float) -> None:
        self.run = run
        self.seconds = 60 * minutes
        self.rank = ranks.rank()
        self.world_size = ranks.world_size()
        #: The number of hooks that this rank has reached. All ranks pass through the same ones.
        self.progress = 0
        self.moved_at = time.monotonic()
        self.finished = threading.Event()

    def setup(self, *_: object, **__: object) -> None:
        self._progress_file(self.rank).unlink(missing_ok=True)

    def _start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._advance()
        threading.Thread(target=self._watch, args=(trainer,), daemon=True).start()

    def _finish(self, *_: object, **__: object) -> None:
        self.finished.set()
        self._progress_file(self.rank).unlink(missing_ok=True)

    def _advance(self, *_: object, **__: object) -> None:
        self.progress += 1
        self.moved_at = time.monotonic()

    on_train_batch_start = on_before_backward = on_train_batch_end = _advance
    on_validation_batch_start = on_validation_batch_end = _advance
    on_test_batch_start = on_test_batch_end = _advance
    on_train_start = on_test_start = _start
    on_train_end = on_test_end = on_exception = _finish

    def _progress_file(self, rank: int) -> Path:
        return self.run.path / f".progress-{rank}"

    def _watch(self, trainer: Trainer) -> None:
        while not self.finished.wait(min(self.seconds / 10, 30)):
            waited = time.monotonic() - self.moved_at
            if waited > self.seconds / 2:
                with suppress(UserError):
                    write_json(self._progress_file(self.rank), self.progress)
            if waited > self.seconds:
                self._end_job(trainer.global_step)

    def _end_job(self, step: int) -> None:
        progress = [self._noted_progress(rank) for rank in range(self.world_size)]
        behind = [rank for rank, hooks in enumerate(progress) if hooks < max(progress)]
        cause = "All ranks wait at the same point."
        if behind:
            cause = f"The others wait for rank {', '.join(map(str, behind))}."
        message = (
            f"Nothing has moved for {self.seconds / 60:g} minutes after step {step:,}. {cause} "
            "Repeat the command to go on from the last checkpoint. If a step can take that long, "
            "raise stuck_minutes."
        )
        self.run.record_failure(behind[0] if behind else None, message)
        print(f"Error: {message}\nRank {self.rank} is here:", file=sys.stderr, flush=True)
        faulthandler.dump_traceback()
        os._exit(1)

    def _noted_progress(self, rank: int) -> int:
        try:
            return read_json(self._progress_file(rank))
        except (OSError, ValueError):  # Even that rank's watchdog thread is frozen.
            return -1


def watchdogs(run: RunFolder, minutes: float | str | None, live_feed: bool) -> list[Callback]:
    """Returns a Watchdog if one is needed. `auto` sets no limit on a live feed, which may idle."""
    if minutes == "auto":
        minutes = None if live_feed else 30
    if minutes is not None and (isinstance(minutes, str) or minutes <= 0):
        raise UserError("stuck_minutes must be a number above 0, auto or null.")
    return [Watchdog(run, minutes)] if minutes and ranks.world_size() > 1 else []
