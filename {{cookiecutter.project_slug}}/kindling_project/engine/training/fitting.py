"""Training, from where the run's folder stands."""

import time
from contextlib import closing
from typing import Any

from lightning import Callback, LightningModule, Trainer

from .. import ranks
from ..batches.datamodule import DataModule
from ..batches.stream import StreamFaults
from ..errors import check_choice, listing
from ..modules.heads import label_names
from ..preprocessing.preprocessor import Stats
from ..runs import build, storage
from ..runs.ancestry import weights_file
from ..runs.config import Config
from ..runs.folder import RunFolder
from ..runs.storage import ENTRY
from ..seeding import Seeding
from ..terminal import say
from . import trainers
from .best_score import BestScore
from .checkpoints import Checkpoints
from .length import trainer_limits
from .loggers import History, chosen_loggers
from .loss import TrainingLoss
from .position import Position
from .watchdog import watchdogs


def fit(config: Config, run: RunFolder, data: DataModule) -> LightningModule | None:
    """Returns the module if it can be scored as it is, once it has the best weights."""
    limits = trainer_limits(config, data)
    patience = config["early_stopping"]["patience"]
    resume_from = run.last if run.last.exists() else None
    step, stats = 0, data.prepared.stats
    if resume_from:
        saved = storage.load(resume_from, mmap=True)
        step, position = saved["global_step"], Position(*saved[ENTRY]["position"])
        waited = saved["callbacks"][BestScore.__name__]["waited"]
        stats = saved[ENTRY]["stats"]  # a later release's could give the model another shape
        del saved  # while it is mapped, Windows would not let the file be replaced
        if step >= limits["max_steps"] or (patience and waited >= patience):
            return None
        data.start = position[:2]
        say(f"Continuing from step {step:,} of {limits['max_steps']:,}.")

    module = build.task(config, stats)
    if config["init_from"] and not resume_from:
        source = weights_file(config["init_from"])
        if new := storage.load_matching(module, source, label_names(stats)):
            say(f"These weights do not fit, and start anew: {listing(new)}.")

    callbacks = _callbacks(config, run, data, stats)
    loggers = [History(run, step), *chosen_loggers(config, run, step)]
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
    ranks.on_rank_zero(lambda: run.update(pace=pace | {"cores": ranks.cores()}))


def _callbacks(config: Config, run: RunFolder, data: DataModule, stats: Stats) -> list[Callback]:
    settings = config["checkpoint"]
    check_choice("checkpoint.mode", settings["mode"], ("auto", "min", "max"))
    loss = TrainingLoss(config["trainer"]["log_every_n_steps"])
    best_score = BestScore(
        settings["monitor"], settings["mode"], config["early_stopping"]["patience"]
    )
    often = settings["every_n_steps"], settings["every_n_minutes"]
    checkpoints = Checkpoints(run, stats, loss, best_score, *often)
    callbacks = watchdogs(run, config["stuck_minutes"], not data.settings.replayable)
    callbacks += [Seeding(config["seed"]), loss, best_score, checkpoints]
    if data.settings.streaming:
        callbacks.append(StreamFaults(run.path / "dropped.jsonl", data.settings.max_dropped))
    return callbacks
