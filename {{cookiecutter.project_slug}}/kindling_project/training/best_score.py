"""Follows validation: chooses the best checkpoint, and stops early."""

import math
import re
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ..errors import UserError, suggestion
from ..terminal import say, show_scores
from .loggers import log
from .scoring import scores_of


class BestScore(Callback):
    """Logs each validation, notes the best, and stops after `patience` that are no better."""

    def __init__(self, monitor: str, mode: str, patience: int | None) -> None:
        self.monitor, self.mode, self.patience = monitor, mode, patience
        self.scores: dict[str, float] = {}
        self.step: int | None = None
        self.waited = 0
        self.chosen_by: dict[str, str] = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("scores", "step", "waited", "chosen_by")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking or not (scores := scores_of(trainer, "validation")):
            return
        name = getattr(module, "monitor", "loss") if self.monitor == "auto" else self.monitor
        name = name.removeprefix("validation/")
        if name not in scores:
            raise UserError(
                f"checkpoint.monitor: there is no score {name!r}. {suggestion(name, scores)}"
            )
        is_error = re.search("loss|mse|mae|error|perplexity", name)
        lower = is_error if self.mode == "auto" else self.mode == "min"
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
        mark = "" if self.waited else "  (best)"
        steps = f"{trainer.global_step:,} of {trainer.max_steps:,}"
        when = f"Epoch {trainer.current_epoch + 1}, step {steps}"
        say(f"{when}: validation {show_scores(scores)}{mark}")
        if self.patience and self.waited >= self.patience:
            say(f"Stopping early: {name} has not improved in {self.waited} validations.")
            trainer.should_stop = True
