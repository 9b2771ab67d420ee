"""Training from where the run's folder stands, and scoring its best checkpoint."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.model_helpers import is_overridden

from .. import ranks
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
    limits, patience = trainers.length(config, data), config["early_stopping"]["patience"]
    step, resume_from = 0, run.last if run.last.exists() else None
    if resume_from:
        saved = storage.load(resume_from, mmap=True)
        step, position = saved["global_step"], Position(*saved[ENTRY]["position"])
        waited = saved["callbacks"][BestScore.__name__]["waited"]
        del saved  # while it is mapped, Windows would not let the file be replaced
        if step >= limits["max_steps"] or (patience and waited >= patience):
            return None
        data.start = position[:2]
        say(f"Continuing from step {step:,} of {limits['max_steps']:,}.")

    module = build.task(config, data.prepared.stats)
    if config["init_from"] and not resume_from:
        source = Path(config["init_from"]).expanduser()
        source = RunFolder(source).best if source.is_dir() else source
        if new := storage.load_matching(module, source):
            say(f"These weights do not fit, and start anew: {listing(new)}.")

    callbacks = _callbacks(config, run, data)
    loggers = [History(run, step), *_chosen_loggers(config, run, step)]
    trainer = trainers.for_training(config, module, limits, callbacks, loggers)
    with closing(data):
        start = time.perf_counter()
        trainer.fit(module, datamodule=data, ckpt_path=resume_from, weights_only=True)
        _record_pace(run, trainer, data, trainer.global_step - step, time.perf_counter() - start)
    trainer.optimizers[0].state.clear()  # scoring has better uses for the memory
    in_float32 = trainer.precision.endswith(("mixed", "32-true"))
    return module if in_float32 and config["trainer"]["strategy"] != "fsdp" else None


def _record_pace(
    run: RunFolder, trainer: Trainer, data: DataModule, steps: int, seconds: float
) -> None:
    loader: Any = trainer.train_dataloader
    waited, plan = ranks.gather(loader.waited), loader.sampler
    batch = getattr(plan, "epoch_rows", plan.steps * data.settings.batch_size) / plan.steps
    pace = {"seconds": seconds, "rows_per_second": steps * batch / seconds}
    pace |= {"waiting": max(waited, default=0) / seconds, "workers": loader.num_workers}
    ranks.once(lambda: run.update(pace=pace | {"cores": ranks.cores()}))


def _callbacks(config: Config, run: RunFolder, data: DataModule) -> list[Callback]:
    settings = config["checkpoint"]
    check_choice("checkpoint.mode", settings["mode"], ("auto", "min", "max"))
    loss = TrainingLoss(config["trainer"]["log_every_n_steps"])
    best_score = BestScore(
        settings["monitor"], settings["mode"], config["early_stopping"]["patience"]
    )
    often = settings["every_n_steps"], settings["every_n_minutes"]
    checkpoints = Checkpoints(run, data.prepared.stats, loss, best_score, *often)
    faults = [StreamFaults(run, data.settings.max_dropped)] if data.settings.streaming else []
    return [Seeding(config["seed"]), loss, best_score, checkpoints, *faults]


def _chosen_loggers(config: Config, run: RunFolder, step: int) -> list[Logger]:
    if not (make := build.factory("logger", config["logger"])):
        return []
    try:
        logger = make(run, step)
    except ModuleNotFoundError as error:
        raise UserError(f"The logger is not installed: {error}") from error
    if not step:  # from the saved config, which holds no secrets
        settings, free = keys.flatten(run.config), FREE_KEYS + LENGTH_KEYS
        logger.log_hyperparams({key: v for key, v in settings if not keys.within(key, free)})
    return [logger]


def log_test_scores(config: Config, run: RunFolder, scores: dict[str, float]) -> None:
    step = storage.load(run.last, mmap=True)["global_step"]
    for logger in _chosen_loggers(config, run, step):
        logger.log_metrics({k: v for k, v in scores.items() if k.startswith("test/")}, step)
        logger.finalize("success")


def best(config: Config, run: RunFolder, module: LightningModule | None = None) -> LightningModule:
    """The module with the best checkpoint's weights."""
    saved = storage.load(run.best, mmap=True)
    module = module or build.task(config, saved[ENTRY]["stats"])
    module.load_state_dict(saved["state_dict"])
    return module


def score(
    config: Config, run: RunFolder, data: DataModule, module: LightningModule
) -> dict[str, float]:
    """The best checkpoint's scores: those it had in validation, and new ones on the test split."""
    scores = {f"validation/{name}": value for name, value in run.entry["validation"].items()}
    tests = len(data.prepared.rows("test")) and config["trainer"].get("limit_test_batches") != 0
    if tests and is_overridden("test_step", module):
        trainer = trainers.for_scoring(config, data)
        with closing(data):
            trainer.test(module, datamodule=data, verbose=False)
        scores |= {f"test/{name}": value for name, value in scores_of(trainer, "test").items()}
    return scores
