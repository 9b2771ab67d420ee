"""Gets a module's scores on the validation and test splits."""

import re
from typing import cast

from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from .. import ranks
from ..batches.loader import close_loaders
from ..modules.task import BaseTask
from ..runs import storage
from ..runs.build import DataModule
from ..runs.config import Config
from ..runs.folder import RunFolder
from . import trainers
from .trainers import TrainerArguments
from .watchdog import watchdogs


def can_test(config: Config, datamodule: DataModule, module: LightningModule) -> bool:
    has_rows = len(datamodule.splits["test"]) > 0 and config.trainer.get("limit_test_batches") != 0
    return has_rows and is_overridden("test_step", module)


def test_arguments(config: Config, run: RunFolder, datamodule: DataModule) -> TrainerArguments:
    callbacks = watchdogs(run, config.stuck_minutes, live_feed=False)
    return trainers.for_testing(config.trainer, datamodule, callbacks)


def best_scores(run: RunFolder, trainer: Trainer) -> dict[str, float]:
    """Returns the best checkpoint's validation scores, and those of the trainer's test, if any."""
    close_loaders()
    validation = storage.load_entry(run.best)["validation"]
    test = scores_of(trainer, "test") if trainer.lightning_module is not None else {}
    scores = {f"validation/{name}": value for name, value in validation.items()}
    return scores | {f"test/{name}": value for name, value in test.items()}


def score(
    config: Config, run: RunFolder, datamodule: DataModule, module: LightningModule
) -> dict[str, float]:
    """Tests a saved run's module, as train.py does after training."""
    trainer = Trainer(**test_arguments(config, run, datamodule))
    if can_test(config, datamodule, module):
        trainer.test(module, datamodule=cast(LightningDataModule, datamodule), verbose=False)
    return best_scores(run, trainer)


def scores_of(trainer: Trainer, split: str) -> dict[str, float]:
    """Returns a Task's scores, or what an ordinary LightningModule logged, such as val_loss."""
    if isinstance(trainer.lightning_module, BaseTask):
        return trainer.lightning_module.scores
    prefix = re.compile(rf"^({split}|{split[:3]})[/_]")  # It matches validation/ and val_ alike.
    logged = trainer.callback_metrics.items()
    return ranks.on_rank_zero(
        lambda: {prefix.sub("", key): float(value) for key, value in logged if prefix.match(key)}
    )
