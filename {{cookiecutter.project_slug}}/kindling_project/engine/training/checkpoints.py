"""Decides when to save and when to stop, in agreement on all ranks.

last.ckpt is written between optimizer steps. A signal only sets a flag: saving inside a handler
would catch the ranks at different collectives, and hang them.
"""

import math
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities.model_helpers import is_overridden

from .. import ranks
from ..errors import UserError
from ..preprocessing.rows import Stats
from ..runs.config import CheckpointSettings
from ..runs.folder import FORMAT, RESULTS, RunFolder
from ..runs.storage import ENTRY, AtomicCheckpointIO, checkpoint_io
from ..signals import STOP_SIGNALS, Stopped, handling
from ..terminal import say
from .best_score import BestScore
from .loggers import save_logs
from .loss import TrainingLoss
from .position import Position, batches_done, steps_done, write_counters
from .resuming import ResumedState
from .votes import Votes


class Checkpoints(Callback):
    """It must come before the user's callbacks, so that it saves before their hooks act.

    A resumed run calls those hooks again, and they must not act twice.
    """

    def __init__(
        self,
        run: RunFolder,
        stats: Stats,
        loss: TrainingLoss,
        best: BestScore,
        settings: CheckpointSettings,
        micro_batches: int,
    ) -> None:
        self.run = run
        self.stats = stats
        self.loss = loss
        self.best = best
        self.settings = settings
        self.micro_batches = micro_batches
        self.position = Position()
        #: Whether training has reached its end, or has been ended by a callback.
        self.ended = False
        #: Whether the latest batch left gradients that no optimizer has used yet.
        self.is_accumulating = False
        #: The first stop signal that this process received.
        self.received: int | None = None
        self.handlers = ExitStack()
        #: The best steps that the latest last.ckpt knows, until `_settle` has acted on that save.
        self.saved_ranking: list[tuple[tuple[float, float], int]] | None = None
        self.votes = Votes()

    def entry(self, trainer: Trainer) -> dict[str, object]:
        """Returns what this project adds to a checkpoint, whichever callback saves it."""
        step = steps_done(trainer)
        return {
            "format": FORMAT,
            "stats": self.stats,
            "position": tuple(self.position),
            "step": step,
            "batches": batches_done(trainer) // self.micro_batches,
            "ended": self.ended,
            "precision": trainer.precision,
            "validation": self.best.scores_at(step),
            "monitor": self.best.chosen_by,
        }

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.files: AtomicCheckpointIO = checkpoint_io(trainer)
        self.files.describe_with(lambda: self.entry(trainer))

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.saved_step, self.saved_at = steps_done(trainer), time.monotonic()
        self.global_step = trainer.global_step
        if self.best.step is not None and not ranks.on_rank_zero(self.run.best.exists):
            say(f"{self.run.best} is gone, so the best checkpoint is chosen anew from here.")
            self.best.forget()
        # Lightning has installed its signal handlers by now, so these replace them.
        self.handlers.enter_context(handling(self._receive))

    def _receive(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received, self.received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.received_at > 5:
            # The next step is not coming, as when a live feed is quiet, so Ctrl-C stops at once.
            raise KeyboardInterrupt

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.position = Position(trainer.current_epoch)
        self._save_or_stop(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, index: int
    ) -> None:
        if index > 0 and not self.is_accumulating:
            self._save_or_stop(trainer)

    def _save_or_stop(self, trainer: Trainer) -> None:
        """Runs between two optimizer steps. Saves if that is due, and stops after a signal."""
        step = steps_done(trainer)
        self._settle()
        stop, is_due = self._agree() if self.votes.is_due() else (None, False)
        if self.settings.every_n_steps:
            is_due = step % self.settings.every_n_steps == 0
        starts_epoch = self.position.step == 0
        if stop or (step > self.saved_step and (is_due or starts_epoch)):
            self._save_last(trainer)
        if stop:
            self._stop(stop, step)

    def _stop(self, received: signal.Signals, step: int) -> NoReturn:
        """Waits for the uploads while further signals are still harmless."""
        self._finish_saving()
        ranks.on_rank_zero(lambda: self.run.back_up(wait=True))
        raise Stopped(received, step)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: object, index: int
    ) -> None:
        self.position = Position(trainer.current_epoch, (index + 1) // self.micro_batches)
        # A module that steps its optimizers without Lightning's wrappers stays at global_step 0.
        is_counted = module.automatic_optimization or trainer.global_step > 0
        self.is_accumulating = is_counted and trainer.global_step == self.global_step
        self.global_step = trainer.global_step
        if 0 < trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True  # This makes Lightning validate, even in mid-epoch.

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.trained_weights = _weight_sums(module)

    def on_validation_batch_start(self, trainer: Trainer, *_: object, **__: object) -> None:
        # Lightning would not return to the last validation, nor to one after data with no length.
        is_endless = math.isinf(trainer.num_training_batches)
        if trainer.should_stop or trainer.sanity_checking or is_endless or self.is_accumulating:
            return
        # After a resume from here, this hook would find no outputs of the epoch's batches.
        if trainer.is_last_batch and is_overridden("on_train_epoch_end", trainer.lightning_module):
            return
        stop, _is_due = self._agree()
        if stop and self._restore_trained_weights(trainer, trainer.lightning_module):
            self.position = self.position._replace(validation_due=True)
            self._save_last(trainer)
            self._stop(stop, steps_done(trainer))

    def _restore_trained_weights(self, trainer: Trainer, module: LightningModule) -> bool:
        """Undoes Lightning's weight averaging, which swaps other weights in for a validation.

        Returns False, and changes nothing, if other code has swapped the weights. The validation
        must then run to its end.
        """
        averaging = [each for each in trainer.callbacks if isinstance(each, WeightAveraging)]  # type: ignore[attr-defined]
        for callback in averaging:
            callback.on_validation_epoch_end(trainer, module)
        [swapped] = ranks.all_sum(not torch.equal(_weight_sums(module), self.trained_weights))
        for callback in averaging if swapped else []:
            callback.on_validation_epoch_start(trainer, module)
        return not swapped

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self.position = self.position._replace(validation_due=False)
        step = steps_done(trainer)
        if self.best.step == step:
            self._save_best(trainer)
        if self.settings.keep_best > 1 and step in [kept for _, kept in self.best.ranking]:
            self._save(trainer, self.run.at_step(step), weights_only=True)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        done = self.position.step * self.micro_batches
        if trainer.is_last_batch or done >= trainer.num_training_batches:
            self.position = Position(self.position.epoch + 1)
        self.ended = True
        if self.best.step is None:
            self._save_best(trainer)
        self._save_last(trainer)
        self._finish_saving()
        stop, _is_due = self._agree()
        if stop:
            self._stop(stop, steps_done(trainer))
        self.handlers.close()

    def on_exception(self, *_: object) -> None:
        self.handlers.close()

    def _agree(self) -> tuple[signal.Signals | None, bool]:
        """Returns the stop signal that any rank received, and whether any rank's save is due."""
        is_due = time.monotonic() - self.saved_at > 60 * self.settings.every_n_minutes
        received = [self.received == number for number in STOP_SIGNALS]
        *votes, due_votes = self.votes.count(*received, is_due)
        stops = [number for number, vote in zip(STOP_SIGNALS, votes, strict=True) if vote]
        stop = stops[0] if stops else None
        return stop, bool(due_votes)

    def _save_last(self, trainer: Trainer) -> None:
        self._save(trainer, self.run.last, weights_only=False)
        self.saved_step, self.saved_at = steps_done(trainer), time.monotonic()
        self.saved_ranking = self.best.ranking.copy()
        self._settle()

    def _settle(self) -> None:
        """Does what must wait until last.ckpt is on the disk. A sharded one takes its time."""
        if self.saved_ranking is None or self.files.is_writing or self.files.error:
            return
        ranking, self.saved_ranking = self.saved_ranking + self.best.ranking, None
        if ranks.rank() > 0:
            return
        if not self.run.record["has_checkpoint"]:
            self.run.update(has_checkpoint=True)
        if self.settings.keep_best > 1:
            # Until now, a resumed run would have gone back to a ranking that still had these.
            self.run.keep_steps([step for _, step in ranking])
        self.run.back_up()

    def _finish_saving(self) -> None:
        self.files.wait()
        self._raise_any_error()
        self._settle()

    def _raise_any_error(self) -> None:
        if error := ranks.on_rank_zero(lambda: self.files.error):
            raise error

    def _save_best(self, trainer: Trainer) -> None:
        self._save(trainer, self.run.best, weights_only=True)

    def _save(self, trainer: Trainer, path: Path, weights_only: bool) -> None:
        self.loss.collect(trainer)
        [failed_ranks] = ranks.all_sum(not _weight_sums(trainer.lightning_module).isfinite().all())
        if failed_ranks:
            raise UserError(self.loss.explain("The weights are not finite after"))
        save_logs(trainer)
        if path == self.run.best and trainer.is_global_zero:
            for name in RESULTS:  # These files describe the weights that are being replaced.
                (self.run.path / name).unlink(missing_ok=True)
        # Weight averaging and pruning put their result into a checkpoint through a hook, which
        # Lightning calls only for a full one. The rest of it is then dropped as it is written.
        is_full = not weights_only or any(map(_edits_checkpoints, trainer.callbacks))  # type: ignore[attr-defined]
        options = {"weights_only": weights_only, "send": self.run.send_shards}
        trainer.save_checkpoint(path, weights_only=not is_full, storage_options=options)
        self._raise_any_error()

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        entry = checkpoint[ENTRY]
        self.position = Position(*entry["position"])
        write_counters(checkpoint, self.position, entry["batches"], self.micro_batches)


def _edits_checkpoints(callback: Callback) -> bool:
    has_hook = type(callback).on_save_checkpoint is not Callback.on_save_checkpoint
    return has_hook and not isinstance(callback, ResumedState)


def _weight_sums(module: LightningModule) -> torch.Tensor:
    """Sums each parameter. Under FSDP, `to_local` gives this rank's shard of it."""
    shards = [getattr(p, "to_local", p.detach)() for p in module.parameters()]
    return torch.stack([shard.sum(dtype=torch.float32) for shard in shards])
