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
        stats: dict[str, Any],
        loss: TrainingLoss,
        best: BestScore,
        every_n_steps: int | None,
        every_n_minutes: float,
    ) -> None:
        self.run, self.stats, self.loss, self.best = run, stats, loss, best
        self.every_n_steps, self.seconds = every_n_steps, 60 * every_n_minutes
        self.position, self.saved_step = Position(), 0
        self.received: int | None = None
        self.handlers = ExitStack()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.saved_step, self.saved_at = trainer.global_step, time.monotonic()
        if self.best.step is not None and not ranks.on_rank_zero(self.run.best.exists):
            say(f"{self.run.best} is gone, so the best checkpoint is chosen anew from here.")
            self.best.step = None
        self.handlers.enter_context(handling(self._receive))  # after Lightning's, so in its place

    def _receive(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received, self.received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.received_at > 5:
            raise KeyboardInterrupt  # the next step is not coming, as when a live feed is quiet

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, index: int
    ) -> None:
        step, round_ = divmod(index, trainer.accumulate_grad_batches)
        if round_:
            return
        self.position = Position(trainer.current_epoch, step)
        stop, late = self._agree()
        periodic = trainer.global_step % self.every_n_steps == 0 if self.every_n_steps else late
        if stop or (trainer.global_step > self.saved_step and (periodic or step == 0)):
            self._save_last(trainer)
        if stop:
            raise Stopped(stop, trainer.global_step)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        steps = (index + 1) // trainer.accumulate_grad_batches
        self.position = Position(trainer.current_epoch, steps)
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # which makes Lightning validate, even in mid-epoch

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # The last validation runs to its end, as Lightning would not return to it.
        if not (trainer.should_stop or trainer.sanity_checking) and (stop := self._agree()[0]):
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
        stop = self._agree()[0]
        self.handlers.close()
        if stop:
            raise Stopped(stop, trainer.global_step)

    def on_exception(self, *_: Any) -> None:
        self.handlers.close()

    def _agree(self) -> tuple[signal.Signals | None, bool]:
        """The signal that any rank has received, and whether any finds it time to save."""
        late = time.monotonic() - self.saved_at > self.seconds
        *votes, any_late = ranks.all_sum(
            *(self.received == number for number in STOP_SIGNALS), late
        )
        stops = [number for number, vote in zip(STOP_SIGNALS, votes, strict=True) if vote]
        return stops[0] if stops else None, bool(any_late)

    def _save_last(self, trainer: Trainer) -> None:
        self._save(trainer, self.run.last, weights_only=False)
        if trainer.is_global_zero and not self.run.record["has_checkpoint"]:
            self.run.update(has_checkpoint=True)
        self.saved_step, self.saved_at = trainer.global_step, time.monotonic()

    def _save(self, trainer: Trainer, path: Path, weights_only: bool) -> None:
        self.loss.collect(trainer)
        shards = [getattr(p, "to_local", p.detach)() for p in trainer.lightning_module.parameters()]
        sums = torch.stack([shard.sum(dtype=torch.float32) for shard in shards])
        if ranks.all_sum(not sums.isfinite().all())[0]:
            raise UserError(self.loss.explain("The weights are not finite after"))
        for logger in trainer.loggers:
            ranks.on_rank_zero(logger.save)
        if path == self.run.best and trainer.is_global_zero:
            for name in RESULTS:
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
