"""Callbacks that follow training: its random state, its loss, and its best validation score."""

import itertools
import json
import math
import re
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from .. import ranks
from ..data.torch_dataset import seed_globals
from ..errors import UserError, listing, suggestion
from ..files import writing
from ..reports.terminal import say, show_scores


def log(trainer: Trainer, values: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({"epoch": trainer.current_epoch, **values}, trainer.global_step)


def scores_of(trainer: Trainer, split: str) -> dict[str, float]:
    """A Task's scores, or what an ordinary LightningModule logged, such as val_loss."""
    if scores := getattr(trainer.lightning_module, "scores", None):
        return scores
    prefix = rf"^({split}|{split[:3]})[/_]"
    logged = trainer.callback_metrics.items()
    return ranks.once(
        lambda: {re.sub(prefix, "", k): float(v) for k, v in logged if re.match(prefix, k)}
    )


class Seeding(Callback):
    """Dropout is seeded from the step and the rank, so no generator's state needs saving."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, index: int
    ) -> None:
        # A hash of whole numbers is the same in every process, and ten times quicker than NumPy's.
        seed = hash((self.seed, trainer.current_epoch, index, trainer.global_rank)) % (1 << 32)
        seed_globals(seed)
        if module.device.type != "cpu":
            torch.get_device_module(module.device).manual_seed(seed)


class TrainingLoss(Callback):
    """Logs the global batches' mean loss, and stops at one that is not finite.

    Losses stay on the device until they are logged or a checkpoint is due, so no step waits for it.
    """

    def __init__(self, every: int) -> None:
        self.every = every
        self.waiting: list[tuple[torch.Tensor, int, Any]] = []
        self.sum, self.steps, self.step = 0.0, 0, 0
        self.share: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {"sum": self.sum, "steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        self.share = trainer.datamodule.share  # type: ignore[attr-defined]
        if outputs and "loss" in outputs:
            self.waiting.append((outputs["loss"], self.step + 1, self.share))
        if trainer.global_step > self.step:
            self.step, self.steps = trainer.global_step, self.steps + 1
            if self.step % self.every == 0 or self.step == trainer.max_steps:
                self._log(trainer)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._log(trainer)

    def collect(self, trainer: Trainer) -> None:
        waiting, self.waiting = self.waiting, []
        if waiting:
            losses = ranks.total(*torch.stack([loss for loss, _, _ in waiting]).tolist())
            for loss, (_, step, share) in zip(losses, waiting, strict=True):
                if not math.isfinite(loss):
                    self.step, self.share = step, share
                    raise UserError(self.explain(f"The loss is {loss} at", trainer))
                self.sum += loss / trainer.world_size

    def explain(self, problem: str, trainer: Trainer) -> str:
        rows = trainer.datamodule.row_ids(self.share)  # type: ignore[attr-defined]
        return (
            f"{problem} step {self.step:,}, whose rows are {listing(rows, 64)}. Check those rows, "
            "or lower optimizer.lr; debug=anomaly finds the operation. Checkpoints are unharmed."
        )

    def _log(self, trainer: Trainer) -> None:
        self.collect(trainer)
        if self.steps:
            rate = min(group["lr"] for group in trainer.optimizers[0].param_groups)
            log(trainer, {"train/loss": self.sum / self.steps, "lr": float(rate)})
            trainer.progress_bar_metrics["loss"] = self.sum / self.steps
            self.sum, self.steps = 0.0, 0


class BestScore(Callback):
    """Logs each validation, notes the best, and stops after `patience` that are no better."""

    def __init__(self, monitor: str, mode: str, patience: int | None) -> None:
        self.monitor, self.mode, self.patience = monitor, mode, patience
        self.scores: dict[str, float] = {}
        self.step: int | None = None
        self.waited = 0
        self.chosen_by: dict[str, str] = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "scores": self.scores,
            "step": self.step,
            "waited": self.waited,
            "chosen_by": self.chosen_by,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def exhausted(self) -> bool:
        return bool(self.patience and self.waited >= self.patience)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking or not (scores := scores_of(trainer, "validation")):
            return
        name = getattr(module, "monitor", "loss") if self.monitor == "auto" else self.monitor
        name = name.removeprefix("validation/")
        if name not in scores:
            raise UserError(
                f"checkpoint.monitor: there is no score {name!r}. {suggestion(name, scores)}"
            )
        lower = (
            self.mode == "min"
            if self.mode != "auto"
            else re.search("loss|mse|mae|error|perplexity", name)
        )
        self.chosen_by = {"name": name, "mode": "min" if lower else "max"}

        def merit(values: dict[str, float]) -> tuple[float, float]:
            """Ties, which are common on a small split, go to the lower loss."""
            value = -values[name] if lower else values[name]
            return -math.inf if math.isnan(value) else value, -values.get("loss", 0)

        if self.step is None or merit(scores) > merit(self.scores):
            self.scores, self.step, self.waited = scores, trainer.global_step, 0
        else:
            self.waited += 1
        log(trainer, {f"validation/{key}": v for key, v in scores.items() if key != "rows"})
        mark = "  (best)" * (not self.waited)
        steps = f"{trainer.global_step:,} of {trainer.max_steps:,}"
        when = f"Epoch {trainer.current_epoch + 1}, step {steps}"
        say(f"{when}: validation {show_scores(scores)}{mark}")
        if self.exhausted:
            say(f"Stopping early: {name} has not improved in {self.waited} validations.")
            trainer.should_stop = True


class StreamFaults(Callback):
    """Lists the rows of a stream that could not be used, and stops if they are many."""

    def __init__(self, run: Any, limit: float) -> None:
        self.path, self.limit = run.path / "dropped.jsonl", limit
        self.rows = self.faults = 0

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        share = trainer.datamodule.share  # type: ignore[attr-defined]
        rows, faults = ranks.total(len(share.place), len(share.dropped))
        self.rows, self.faults = self.rows + int(rows), self.faults + int(faults)
        if faults and (found := ranks.gather(share.dropped)):
            with writing(self.path), self.path.open("a", encoding="utf-8") as file:
                for row, reason in itertools.chain(*found):
                    file.write(json.dumps({"row": row, "reason": reason}) + "\n")
        if self.faults > max(100, self.limit * self.rows):
            raise UserError(
                f"{self.faults:,} of the stream's last {self.rows:,} rows cannot be used: see "
                f"{self.path}. If its head lacks some classes, shuffle it or set data.label_names."
            )
