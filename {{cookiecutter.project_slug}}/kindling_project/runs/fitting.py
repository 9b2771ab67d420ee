"""Training from where the run's folder stands, and scoring its best checkpoint."""

from contextlib import closing
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..data.datamodule import DataModule
from ..errors import UserError, check_choice, listing
from ..reports.terminal import say
from . import build, keys, storage, trainers
from .checkpoints import Checkpoints
from .cli import Config
from .folder import FREE_KEYS, LENGTH_KEYS, RunFolder
from .loggers import History
from .position import Position
from .storage import ENTRY
from .watching import BestScore, Seeding, StreamFaults, TrainingLoss, scores_of


def fit(config: Config, run: RunFolder, data: DataModule) -> LightningModule | None:
    """Returns the module if it can be scored as it is, once it has the best weights."""
    limits, settings = trainers.length(config, data), config["checkpoint"]
    check_choice("checkpoint.mode", settings["mode"], ("auto", "min", "max"))
    step, patience = 0, config["early_stopping"]["patience"]
    if resuming := run.last.exists():
        saved = storage.load(run.last, mmap=True)
        step, position = saved["global_step"], Position(*saved[ENTRY]["position"])
        waited = saved["callbacks"][BestScore.__name__]["waited"]
        del saved
        if step >= limits["max_steps"] or (patience and waited >= patience):
            return None
        data.start = position[:2]
        say(f"Continuing from step {step:,} of {limits['max_steps']:,}.")
    module = build.task(config, data.prepared.stats)
    if config["init_from"] and not resuming:
        source = Path(config["init_from"]).expanduser()
        if new := storage.load_matching(
            module, RunFolder(source).best if source.is_dir() else source
        ):
            say(f"These weights do not fit, and start anew: {listing(new)}.")

    loss, best = (
        TrainingLoss(config["trainer"]["log_every_n_steps"]),
        BestScore(settings["monitor"], settings["mode"], patience),
    )
    often = settings["every_n_steps"], settings["every_n_minutes"]
    callbacks: list[Callback] = [Seeding(config["seed"]), loss, best]
    callbacks.append(Checkpoints(run, data.prepared.stats, loss, best, *often))
    if data.settings.streaming:
        callbacks.append(StreamFaults(run, data.settings.max_dropped))
    loggers: list[Any] = [History(run, step)]
    if make_logger := build.factory("logger", config["logger"]):
        try:
            loggers.append(make_logger(run, step))
        except ModuleNotFoundError as error:
            raise UserError(f"The logger is not installed: {error}") from error
        same = {
            k: v for k, v in keys.flatten(run.config) if not keys.within(k, FREE_KEYS + LENGTH_KEYS)
        }
        if not resuming:
            loggers[-1].log_hyperparams(same)
    trainer = trainers.for_training(config, module, limits, callbacks, loggers)
    with closing(data):
        trainer.fit(
            module, datamodule=data, ckpt_path=run.last if resuming else None, weights_only=True
        )
    plain = config["trainer"]["strategy"] != "fsdp" and trainer.precision.endswith(
        ("mixed", "32-true")
    )
    return module if plain else None


def score(
    config: Config, run: RunFolder, data: DataModule, module: LightningModule | None = None
) -> tuple[dict[str, float], LightningModule]:
    """The best checkpoint's scores: those it had in validation, and new ones on the test split."""
    saved = storage.load(run.best, mmap=True)
    module = module or build.task(config, saved[ENTRY]["stats"])
    module.load_state_dict(saved["state_dict"])
    scores = {f"validation/{name}": value for name, value in saved[ENTRY]["validation"].items()}
    tests = len(data.prepared.rows("test")) and config["trainer"].get("limit_test_batches") != 0
    if tests and is_overridden("test_step", module):
        trainer = trainers.for_scoring(config, data)
        with closing(data):
            trainer.test(module, datamodule=data, verbose=False)
        scores |= {f"test/{name}": value for name, value in scores_of(trainer, "test").items()}
    return scores, module
