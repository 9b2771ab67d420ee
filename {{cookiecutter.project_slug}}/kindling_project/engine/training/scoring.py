"""Tests a run's module."""

from typing import cast

from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..batches.loader import close_loaders
from ..modules.task import BaseTask
from ..runs import precision, storage
from ..runs.build import DataModule
from ..runs.config import Config
from ..runs.folder import RunFolder
from ..runs.weights import LoadWeights
from ..seeding import Seeding
from . import trainers
from .length import is_empty
from .scores import Scores, scores_of
from .trainers import TrainerArguments
from .watchdog import watchdogs


def can_test(config: Config, datamodule: DataModule, module: LightningModule) -> bool:
    if config.trainer.get("limit_test_batches") == 0 or not is_overridden("test_step", module):
        return False
    return not is_empty(datamodule.test_dataloader())


def test_arguments(
    config: Config,
    run: RunFolder,
    datamodule: DataModule,
    module: LightningModule,
    callbacks: list[Callback],
    loggers: list[Logger],
) -> TrainerArguments:
    callbacks = [*watchdogs(run, config.stuck_minutes, live_feed=False), Scores(), *callbacks]
    if not isinstance(module, BaseTask):
        callbacks = [Seeding(config.seed), LoadWeights(run), *callbacks]
    arguments = trainers.for_testing(config, module, datamodule, callbacks)
    saved = storage.load(run.weights, mmap=True)
    arguments["precision"] = precision.for_scoring(saved, arguments["accelerator"], module)
    precision.hold_frozen(module, precision.DTYPES.get(arguments["precision"]))
    # A module's hooks may write to `self.logger`, so there always is one.
    return arguments | {"logger": loggers or [DummyLogger()], "default_root_dir": run.path}


def best_scores(run: RunFolder, trainer: Trainer) -> dict[str, float]:
    """Returns the best checkpoint's validation scores, and those of the trainer's test, if any."""
    close_loaders()
    validation = storage.load_entry(run.weights)["validation"]
    scores = {f"validation/{name}": value for name, value in validation.items()}
    scores |= {f"initial/{k}": v for k, v in run.record.get("initial_scores", {}).items()}
    return scores | {f"test/{name}": value for name, value in scores_of(trainer).items()}


def score(
    config: Config, run: RunFolder, datamodule: DataModule, module: LightningModule
) -> dict[str, float]:
    """Tests a saved run's module, as train.py does after training."""
    trainer = Trainer(**test_arguments(config, run, datamodule, module, [], []))
    if can_test(config, datamodule, module):
        trainer.test(module, datamodule=cast(LightningDataModule, datamodule), verbose=False)
    return best_scores(run, trainer)
