"""Decides when to save and when to stop, in agreement on all ranks.

last.ckpt is written between optimizer steps. A signal only sets a flag: saving inside a handler
would catch the ranks at different collectives, and hang them.
"""

import signal
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from .. import ranks
from ..errors import UserError
from ..preprocessing.rows import Stats
from ..runs.folder import FORMAT, RESULTS, RunFolder
from ..runs.storage import ENTRY, AtomicCheckpointIO
from ..signals import STOP_SIGNALS, Stopped, handling
from ..terminal import say
from .best_score import BestScore
from .loss import TrainingLoss
from .position import Position, write_counters


class Checkpoints(Checkpoint):
    def __init__(
        self,
        run: RunFolder,
        stats: Stats,
        loss: TrainingLoss,
        best: BestScore,
        every_n_steps: int | None,
        every_n_minutes: float,
    ) -> None:
        self.run = run
        self.stats = stats
        self.loss = loss
        self.best = best
        self.every_n_steps = every_n_steps
        self.every_n_seconds = 60 * every_n_minutes
        self.position = Position()
        self.saved_step = 0
        #: The first stop signal that this process received.
        self.received: int | None = None
        self.handlers = ExitStack()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.saved_step, self.saved_at = trainer.global_step, time.monotonic()
        if self.best.step is not None and not ranks.on_rank_zero(self.run.best.exists):
            say(f"{self.run.best} is gone, so the best checkpoint is chosen anew from here.")
            self.best.step = None
        # Lightning has installed its signal handlers by now, so these replace them.
        self.handlers.enter_context(handling(self._receive))

    def _receive(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received, self.received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.received_at > 5:
            # The next step is not coming, as when a live feed is quiet, so Ctrl-C stops at once.
            raise KeyboardInterrupt

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, index: int
    ) -> None:
        step, micro_batch = divmod(index, trainer.accumulate_grad_batches)
        if micro_batch > 0:
            return
        self.position = Position(trainer.current_epoch, step)
        stop, is_due = self._agree()
        if self.every_n_steps:
            is_due = trainer.global_step % self.every_n_steps == 0
        has_unsaved_steps = trainer.global_step > self.saved_step
        starts_epoch = step == 0
        if stop or (has_unsaved_steps and (is_due or starts_epoch)):
            self._save_last(trainer)
        if stop:
            raise Stopped(stop, trainer.global_step)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: object, index: int
    ) -> None:
        steps = (index + 1) // trainer.accumulate_grad_batches
        self.position = Position(trainer.current_epoch, steps)
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # This makes Lightning validate, even in mid-epoch.

    def on_validation_batch_start(self, trainer: Trainer, *_: object, **__: object) -> None:
        # The last validation runs to its end, as Lightning would not return to it.
        if trainer.should_stop or trainer.sanity_checking:
            return
        stop, _is_due = self._agree()
        if stop:
            self.position = self.position._replace(validation_due=True)
            self._save_last(trainer)
            raise Stopped(stop, trainer.global_step)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.position = self.position._replace(validation_due=False)
        if not trainer.sanity_checking and self.best.step == trainer.global_step:
            self._save(trainer, self.run.best, weights_only=True)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.position.step * trainer.accumulate_grad_batches >= trainer.num_training_batches:
            self.position = Position(self.position.epoch + 1)
        if self.best.step is None:
            self._save(trainer, self.run.best, weights_only=True)
        self._save_last(trainer)
        stop, _is_due = self._agree()
        self.handlers.close()
        if stop:
            raise Stopped(stop, trainer.global_step)

    def on_exception(self, *_: object) -> None:
        self.handlers.close()

    def _agree(self) -> tuple[signal.Signals | None, bool]:
        """Returns the stop signal that any rank received, and whether any rank's save is due."""
        is_due = time.monotonic() - self.saved_at > self.every_n_seconds
        received = [self.received == number for number in STOP_SIGNALS]
        *votes, due_votes = ranks.all_sum(*received, is_due)
        stops = [number for number, vote in zip(STOP_SIGNALS, votes, strict=True) if vote]
        stop = stops[0] if stops else None
        return stop, bool(due_votes)

    def _save_last(self, trainer: Trainer) -> None:
        self._save(trainer, self.run.last, weights_only=False)
        if trainer.is_global_zero and not self.run.record["has_checkpoint"]:
            self.run.update(has_checkpoint=True)
        self.saved_step, self.saved_at = trainer.global_step, time.monotonic()

    def _save(self, trainer: Trainer, path: Path, weights_only: bool) -> None:
        self.loss.collect(trainer)
        if not _weights_are_finite(trainer.lightning_module):
            raise UserError(self.loss.explain("The weights are not finite after"))
        for logger in trainer.loggers:
            ranks.on_rank_zero(logger.save)
        if path == self.run.best and trainer.is_global_zero:
            for name in RESULTS:  # These files describe the weights that are being replaced.
                (self.run.path / name).unlink(missing_ok=True)
        entry = {
            "format": FORMAT,
            "stats": self.stats,
            "position": tuple(self.position),
            "validation": self.best.scores,
            "monitor": self.best.chosen_by,
        }
        trainer.save_checkpoint(path, weights_only=weights_only, storage_options={ENTRY: entry})
        files = cast(AtomicCheckpointIO, trainer.strategy.checkpoint_io)
        if error := ranks.on_rank_zero(lambda: files.error):
            raise error

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.position = Position(*checkpoint[ENTRY]["position"])
        write_counters(checkpoint, self.position, trainer.accumulate_grad_batches)


def _weights_are_finite(module: LightningModule) -> bool:
    """Checks the weights of all ranks. Under FSDP, `to_local` gives this rank's shard of each."""
    shards = [getattr(p, "to_local", p.detach)() for p in module.parameters()]
    sums = torch.stack([shard.sum(dtype=torch.float32) for shard in shards])
    [failed_ranks] = ranks.all_sum(not sums.isfinite().all())
    return failed_ranks == 0
