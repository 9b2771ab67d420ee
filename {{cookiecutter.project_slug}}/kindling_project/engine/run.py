"""One training job, as train.py sees it. All ranks call each method, and rank 0 writes."""

import traceback
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Self

from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    StochasticWeightAveraging,
)

from . import ranks
from .batches.loader import close_loaders
from .errors import UserError, listing
from .files import read_json, write_json
from .gpu.micro_batches import fewest_that_fit
from .modules.heads import label_names
from .modules.spreading import wait_for_others
from .modules.task import BaseTask
from .ordinary.datamodule import LoaderData
from .pipeline import PreparedData
from .reports.data import report_data, report_loaders
from .reports.run import report_run
from .runs import build, devices, precision, storage
from .runs.ancestry import earlier_splits, record_lineage, weights_file
from .runs.build import DataModule
from .runs.claim import claim, find_run
from .runs.config import Config
from .runs.continuing import keep_earlier_defaults
from .runs.instantiation import as_partial
from .runs.storage import ENTRY
from .runs.weights import open_model
from .seeding import Seeding
from .terminal import say, say_scores, say_warnings
from .training import scoring, trainers
from .training.best_score import BestScore
from .training.checkpoints import Checkpoints
from .training.curves import Curves
from .training.initial import BeforeTraining
from .training.length import Limits, trainer_limits
from .training.loggers import History, chosen_loggers
from .training.loss import TrainingLoss
from .training.module_logs import ModuleLogs
from .training.pace import RecordPace
from .training.recipes import recipes
from .training.resuming import ResumedState
from .training.scores import Scores
from .training.streams import StreamBookmarks, StreamFaults
from .training.trainers import TrainerArguments
from .training.user_callbacks import fitted_callbacks, has_test_hooks, in_order
from .training.watchdog import watchdogs


class Run:
    """Finds the job's folder. Use it in a `with` block, whose end is recorded in run.json."""

    def __init__(self, config: Config) -> None:
        given, config = config, build.check(config)
        trainers.check_trainer(config.trainer)
        self.config = config
        with ExitStack() as stack:
            self.folder = stack.enter_context(find_run(config))
            keep_earlier_defaults(self.folder, given)  # train.py builds from that one.
            #: The splits that this run has already, or that the run of `init_from` had.
            self.earlier_splits = earlier_splits(config, self.folder)
            self._exit_stack = stack.pop_all()
        self._first_callbacks: list[Callback] = []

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
        config, folder, data = self.config, self.folder, build.data_of(datamodule)
        self.datamodule, self.data = datamodule, data
        self._exit_stack.enter_context(claim(folder, config, data))
        self.is_finished = ranks.on_rank_zero(lambda: folder.record["status"]) == "finished"
        if self.is_finished:
            say(f"{folder.name} is finished already.")
            self._say_result()
            return
        if isinstance(data, LoaderData):
            ranks.on_rank_zero(lambda: report_loaders(data, folder.path, bool(config.init_from)))
        else:
            ranks.on_rank_zero(lambda: report_data(data, folder.path, config.export_splits))
        ranks.on_rank_zero(lambda: record_lineage(config, folder, data))

        #: The statistics to build the task from.
        self.stats = data.stats
        #: The checkpoint to resume from, if there is one.
        self.last_checkpoint: Path | None = None
        self._saved: storage.Checkpoint = {}
        if folder.last.exists():
            saved = storage.load(folder.last, mmap=True)
            self.last_checkpoint = folder.last
            # A later release could fit other statistics, and so give the model another shape.
            self.stats = saved[ENTRY]["stats"]
            waited = saved["callbacks"][BestScore.__name__]["waited"]
            self._saved = saved[ENTRY] | {"global_step": saved["global_step"], "waited": waited}

    def load_initial_weights(self, task: LightningModule) -> None:
        """Loads the weights of `init_from`, unless the run is resuming."""
        if not self.config.init_from or self.last_checkpoint:
            return
        source = weights_file(self.config.init_from)

        def load(*_: object) -> None:
            if new := storage.load_matching(task, source, label_names(self.stats)):
                say(f"These weights do not fit, and start anew: {listing(new)}.")

        if isinstance(task, BaseTask):
            load()
        else:  # An ordinary module may build its layers in `setup`.
            self._first_callbacks.append(LambdaCallback(on_fit_start=load))

    def trainer_arguments(self, task: LightningModule) -> TrainerArguments:
        """Returns the `trainer` section, with the run's length, callbacks, loggers and plugins."""
        config, folder, step = self.config, self.folder, self._saved.get("step", 0)
        section = as_partial(config.trainer).keywords
        if section["accumulate_grad_batches"] == "auto":
            section["accumulate_grad_batches"] = self._settle_micro_batches(task)
        self._user_callbacks = recipes(config) + fitted_callbacks(section.get("callbacks"), folder)
        own_pace = (StochasticWeightAveraging, GradientAccumulationScheduler)
        counts_batches = task.automatic_optimization and not any(
            isinstance(callback, own_pace) for callback in self._user_callbacks
        )
        limits = trainer_limits(config, self.datamodule, task, counts_batches)
        if self._saved and self._has_trained_enough(limits):
            # Only the test and the report are left, so `fit` must return at once.
            limits["limit_train_batches"] = 0
            limits["max_epochs"] = -1
        elif self._saved:
            total = (
                f" of {limits['max_steps']:,}" if counts_batches and limits["max_steps"] > 0 else ""
            )
            say(f"Continuing from step {step:,}{total}.")
        # The chosen logger comes first, which makes it `trainer.logger`.
        loggers = [*chosen_loggers(config.logger, folder, step), History(folder, step)]
        arguments = trainers.for_training(config, section, task, self.datamodule, self._callbacks())
        return arguments | limits | {"logger": loggers, "default_root_dir": folder.path}

    def _settle_micro_batches(self, task: LightningModule) -> int:
        data, trainer = self.data, self.config.trainer
        is_own = isinstance(data, LoaderData) or not isinstance(task, BaseTask)
        if is_own or trainer.get("strategy") == "fsdp":
            raise UserError(
                "trainer.accumulate_grad_batches=auto needs a Task on this project's data module, "
                "without FSDP. Give it a number."
            )
        assert isinstance(task, BaseTask) and not isinstance(data, LoaderData)
        device = devices.own_device(self.config.raw["trainer"])
        name = trainer.get("precision")
        name = precision.for_training(device.type, task) if name == "auto" else name
        count = fewest_that_fit(task, data, device, precision.DTYPES.get(name))
        data.batching = replace(data.batching, micro_batches=count)
        ranks.on_rank_zero(lambda: self.folder.update(micro_batches=count))
        say(f"trainer.accumulate_grad_batches=auto is {count} on these devices.")
        return count

    def _has_trained_enough(self, limits: Limits) -> bool:
        saved, patience = self._saved, self.config.early_stopping.patience
        epoch = saved["position"][0]
        return (
            0 < limits["max_steps"] <= saved["global_step"]
            or 0 < limits["max_epochs"] < epoch + saved["ended"]
            or (saved["ended"] and not self.config.extend)
            or (bool(patience) and saved["waited"] >= patience)
        )

    def _callbacks(self) -> list[Callback]:
        config, folder, data = self.config, self.folder, self.data
        checkpoint, micro_batches = config.checkpoint, data.batching.micro_batches
        curves = Curves(config.trainer.get("log_every_n_steps"))
        loss = TrainingLoss(curves, data.row_ids)
        scores = Scores()
        best = BestScore(scores, checkpoint, config.early_stopping.patience)
        callbacks = [
            *watchdogs(folder, config.stuck_minutes, live_feed=not config.data.replayable),
            Seeding(config.seed),
            *self._first_callbacks,
            ResumedState(micro_batches),
            ModuleLogs(),
            curves,
            loss,
            scores,
            best,
            RecordPace(folder),
            Checkpoints(folder, self.stats, loss, best, checkpoint, micro_batches),
        ]
        if config.data.streaming:
            callbacks.append(StreamFaults(folder.path / "dropped.jsonl", config.data.max_dropped))
        if isinstance(data, PreparedData):
            is_resumed = self.last_checkpoint is not None
            callbacks.append(BeforeTraining(folder, data, is_resumed, build.is_sharded(config)))
        if isinstance(data, PreparedData) and data.source.lanes:
            callbacks.append(StreamBookmarks(data.bookmarks))
        return in_order(callbacks, self._user_callbacks, best)

    def load_best_weights(self, task: LightningModule) -> LightningModule:
        """Returns the task with best.ckpt's weights. It is rebuilt if it was sharded or cast."""
        close_loaders()
        self.folder.share(self.folder.best)
        for optimizer in task.trainer.optimizers:
            optimizer.state.clear()  # Testing has better uses for the memory.
        in_float32 = task.trainer.precision.endswith(("mixed", "32-true"))
        is_reusable = in_float32 and self.config.trainer.get("strategy") != "fsdp"
        if build.is_sharded(self.config):
            for parameter in task.parameters():  # The caller still refers to the sharded task.
                parameter.grad = None
                getattr(parameter, "to_local", parameter.detach)().untyped_storage().resize_(0)
        self._best_task = open_model(self.config, self.folder, task if is_reusable else None)
        if isinstance(task, BaseTask) and isinstance(self._best_task, BaseTask):
            self._best_task.initial_values = task.initial_values
        return self._best_task

    def test_arguments(self) -> TrainerArguments:
        """Returns the arguments of a Trainer that tests on the same devices."""
        config, folder, task = self.config, self.folder, self._best_task
        step = ranks.on_rank_zero(lambda: storage.load_entry(folder.last)["step"])
        callbacks = [ModuleLogs(step), *filter(has_test_hooks, self._user_callbacks)]
        loggers = chosen_loggers(config.logger, folder, step) if self.can_test(task) else []
        return scoring.test_arguments(config, folder, self.datamodule, task, callbacks, loggers)

    def can_test(self, task: LightningModule) -> bool:
        """Says whether there are test rows, and the task has a `test_step`."""
        return scoring.can_test(self.config, self.datamodule, task)

    def report(self, task: LightningModule, trainer: Trainer) -> None:
        """Writes metrics.json and report.html, and marks the run as finished."""
        folder = self.folder
        scores = scoring.best_scores(folder, trainer)
        if ranks.rank() == 0:
            write_json(folder.path / "metrics.json", scores)
            task.to(devices.own_device(self.config.raw["trainer"]))
            folder.update(score_titles=dict(getattr(task, "score_titles", ())))
            report_run(folder, self.data, task)
            folder.update(status="finished", monitor=storage.load_entry(folder.best)["monitor"])
        wait_for_others(task)
        self._say_result()

    def _say_result(self) -> None:
        if ranks.rank() == 0:
            folder = self.folder
            say_scores(folder.scores, folder.record.get("score_titles", {}))
            say(f"Report: {folder.name}/report.html")
            with suppress(OSError):
                say_warnings(read_json(folder.path / "data_report.json")["warnings"], 5)


def _is_refusal_by_trainer(error: BaseException | None) -> bool:
    """The Trainer's constructor checks its arguments, so what it raises is the user's to fix."""
    if not isinstance(error, MisconfigurationException | ValueError | TypeError):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_qualname == "Trainer.__init__" for frame, _ in frames)
