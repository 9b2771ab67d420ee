"""One training job, as train.py sees it. All ranks call each method, and rank 0 writes."""

import traceback
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Self

from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException

from . import ranks
from .batches.loader import close_loaders
from .errors import UserError, listing
from .files import write_json
from .modules.heads import label_names
from .reports.data import report_data
from .reports.run import report_run
from .runs import build, devices, storage
from .runs.ancestry import earlier_splits, record_lineage, weights_file
from .runs.build import DataModule
from .runs.claim import claim, find_run
from .runs.config import Config
from .runs.saved import open_model
from .runs.storage import ENTRY
from .seeding import Seeding
from .terminal import say, say_scores
from .training import scoring, trainers
from .training.best_score import BestScore
from .training.checkpoints import Checkpoints
from .training.length import trainer_limits
from .training.loggers import History, chosen_loggers, log_test_scores
from .training.loss import TrainingLoss
from .training.pace import RecordPace
from .training.stream_faults import StreamFaults
from .training.trainers import TrainerArguments
from .training.watchdog import watchdogs


class Run:
    """Finds the job's folder. Use it in a `with` block, whose end is recorded in run.json."""

    def __init__(self, config: Config) -> None:
        build.check(config)
        trainers.check_trainer(config.trainer)
        self.config = config
        self.folder = find_run(config)
        #: The splits that this run has already, or that the run of `init_from` had.
        self.earlier_splits = earlier_splits(config, self.folder)
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        close_loaders()
        self._exit_stack.__exit__(kind, error, trace)
        if _is_refusal_by_trainer(error):
            raise UserError(f"In the trainer section: {error}") from error

    def begin(self, datamodule: DataModule) -> None:
        """Locks the folder, and writes the data report. It refuses a folder with another run."""
        config, folder, data = self.config, self.folder, datamodule.data
        self.datamodule = datamodule
        self._exit_stack.enter_context(claim(folder, config, data))
        self.is_finished = ranks.on_rank_zero(lambda: folder.record["status"]) == "finished"
        if self.is_finished:
            say(f"{folder.path} is finished already.")
            self._say_result()
            return
        ranks.on_rank_zero(lambda: report_data(data, folder.path, config.export_splits))
        ranks.on_rank_zero(lambda: record_lineage(config, folder, data))

        #: The statistics to build the task from.
        self.stats = data.stats
        #: The checkpoint to resume from, if there is one.
        self.last_checkpoint: Path | None = None
        self._step = self._validations_waited = 0
        if folder.last.exists():
            saved = storage.load(folder.last, mmap=True)
            self.last_checkpoint = folder.last
            # A later release could fit other statistics, and so give the model another shape.
            self.stats = saved[ENTRY]["stats"]
            self._step = saved["global_step"]
            self._validations_waited = saved["callbacks"][BestScore.__name__]["waited"]

    def load_initial_weights(self, task: LightningModule) -> None:
        """Loads the weights of `init_from`, unless the run is resuming."""
        if not self.config.init_from or self.last_checkpoint:
            return
        source = weights_file(self.config.init_from)
        if new := storage.load_matching(task, source, label_names(self.stats)):
            say(f"These weights do not fit, and start anew: {listing(new)}.")

    def trainer_arguments(self, task: LightningModule) -> TrainerArguments:
        """Returns the `trainer` section, with the run's length, callbacks, loggers and plugins."""
        config, folder, step = self.config, self.folder, self._step
        limits = trainer_limits(config, self.datamodule)
        patience = config.early_stopping.patience
        if step >= limits["max_steps"] or (patience and self._validations_waited >= patience):
            # Only the test and the report are left, so `fit` must return at once.
            limits["limit_train_batches"] = 0
            limits["max_epochs"] = -1
        elif self.last_checkpoint:
            say(f"Continuing from step {step:,} of {limits['max_steps']:,}.")
        loggers = [History(folder, step), *chosen_loggers(config.logger, folder, step)]
        callbacks = self._callbacks()
        arguments = trainers.for_training(config.trainer, task, self.datamodule, callbacks, loggers)
        return arguments | limits

    def _callbacks(self) -> list[Callback]:
        config, folder, checkpoint = self.config, self.folder, self.config.checkpoint
        loss = TrainingLoss(config.trainer.get("log_every_n_steps"), self.datamodule.data.row_ids)
        best = BestScore(checkpoint.monitor, checkpoint.mode, config.early_stopping.patience)
        intervals = checkpoint.every_n_steps, checkpoint.every_n_minutes
        callbacks = [
            *watchdogs(folder, config.stuck_minutes, live_feed=not config.data.replayable),
            Seeding(config.seed),
            loss,
            best,
            RecordPace(folder, config.data.batch_size),
            Checkpoints(folder, self.stats, loss, best, *intervals),
        ]
        if config.data.streaming:
            callbacks.append(StreamFaults(folder.path / "dropped.jsonl", config.data.max_dropped))
        return callbacks

    def load_best_weights(self, task: LightningModule) -> LightningModule:
        """Returns the task with best.ckpt's weights. It is rebuilt if it was sharded or cast."""
        close_loaders()
        for optimizer in task.trainer.optimizers:
            optimizer.state.clear()  # Testing has better uses for the memory.
        in_float32 = task.trainer.precision.endswith(("mixed", "32-true"))
        is_reusable = in_float32 and self.config.trainer.get("strategy") != "fsdp"
        return open_model(self.config, self.folder, task if is_reusable else None)

    def test_arguments(self) -> TrainerArguments:
        """Returns the arguments of a Trainer that tests on the same devices, in float32."""
        return scoring.test_arguments(self.config, self.folder, self.datamodule)

    def can_test(self, task: LightningModule) -> bool:
        """Says whether there are test rows, and the task has a `test_step`."""
        return scoring.can_test(self.config, self.datamodule, task)

    def report(self, task: LightningModule, trainer: Trainer) -> None:
        """Writes metrics.json and report.html, and marks the run as finished."""
        folder = self.folder
        scores = scoring.best_scores(folder, trainer)
        if ranks.rank() == 0:
            write_json(folder.path / "metrics.json", scores)
            log_test_scores(self.config.logger, folder, scores)
            task.to(devices.own_device(self.config.raw["trainer"]))
            report_run(folder, self.datamodule.data, task)
            folder.update(status="finished", monitor=storage.load_entry(folder.best)["monitor"])
        self._say_result()

    def _say_result(self) -> None:
        if ranks.rank() == 0:
            say_scores(self.folder.scores)
            say(f"Report: {self.folder.path / 'report.html'}")


def _is_refusal_by_trainer(error: BaseException | None) -> bool:
    """The Trainer's constructor checks its arguments, so what it raises is the user's to fix."""
    if not isinstance(error, MisconfigurationException | ValueError | TypeError):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_qualname == "Trainer.__init__" for frame, _ in frames)
