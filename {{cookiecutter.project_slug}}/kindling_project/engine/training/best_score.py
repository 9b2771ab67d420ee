"""Follows validation: chooses the best checkpoint, and stops early."""

import math
import re
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ..errors import UserError, nearest, suggestion
from ..terminal import say, show_scores
from .loggers import log
from .scoring import scores_of

#: The words by which a score's name shows which way it improves. The first that fits counts.
MODES = {
    "min": "loss error mse rmse mae perplexity",
    "max": "accuracy acc f1 auroc auc precision recall r2 map iou dice bleu rouge1 rouge2 rougel",
}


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

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        name, mode = self.monitor.removeprefix("validation/"), self.mode
        own = getattr(module, "monitor", "loss")
        name = own if name == "auto" else name
        if mode == "auto" and name == own:
            mode = getattr(module, "monitor_mode", mode)
        if mode == "auto":
            words = set(re.findall("[a-z0-9]+", name.lower()))
            modes = [mode for mode, known in MODES.items() if words.intersection(known.split())]
            if not modes:
                close = nearest(name, " ".join(MODES.values()).split(), cutoff=0.8)
                raise UserError(
                    f"Is a lower {name} better, or a higher? Set checkpoint.mode=min or max, or "
                    "the Task's monitor_mode." + (f" Did you mean {close}?" if close else "")
                )
            mode = modes[0]
        self.monitor, self.mode = name, mode

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking or not (scores := scores_of(trainer, "validation")):
            return
        if self.monitor not in scores:
            hint = suggestion(self.monitor, scores)
            raise UserError(f"checkpoint.monitor: there is no score {self.monitor!r}. {hint}")
        self.chosen_by = {"name": self.monitor, "mode": self.mode}
        if self.step is None or self._merit(scores) > self._merit(self.scores):
            self.scores, self.step, self.waited = scores, trainer.global_step, 0
        else:
            self.waited += 1
        log(trainer, {f"validation/{key}": v for key, v in scores.items() if key != "rows"})
        steps = f"{trainer.global_step:,} of {trainer.max_steps:,}"
        when = f"Epoch {trainer.current_epoch + 1}, step {steps}"
        say(f"{when}: validation {show_scores(scores)}" + ("" if self.waited else "  (best)"))
        if self.patience and self.waited >= self.patience:
            say(f"Stopping early: {self.monitor} has not improved in {self.waited} validations.")
            trainer.should_stop = True

    def _merit(self, scores: dict[str, float]) -> tuple[float, float]:
        """Ties, which are common on a small split, go to the lower loss."""
        value = -scores[self.monitor] if self.mode == "min" else scores[self.monitor]
        return -math.inf if math.isnan(value) else value, -scores.get("loss", 0)
