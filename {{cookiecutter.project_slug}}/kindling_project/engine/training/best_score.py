"""Follows validation: chooses the best checkpoint, and stops early."""

import math
import re

from lightning import Callback, LightningModule, Trainer

from ..errors import UserError, nearest, suggestion
from ..terminal import say, show_scores
from .loggers import log
from .scoring import scores_of

#: These words in a score's name show which way it improves. If both modes match, "min" wins.
MODES = {
    "min": "loss error mse rmse mae perplexity",
    "max": "accuracy acc f1 auroc auc precision recall r2 map iou dice bleu rouge1 rouge2 rougel",
}


class BestScore(Callback):
    """Logs each validation and notes the best. Stops after `patience` that do not improve on it."""

    def __init__(self, monitor: str, mode: str, patience: int | None) -> None:
        self.monitor = monitor
        self.mode = mode
        self.patience = patience
        #: The scores of the best validation so far, and its step.
        self.scores: dict[str, float] = {}
        self.step: int | None = None
        #: The number of validations since the best one.
        self.waited = 0
        #: The name and the mode of the score that chose the best validation.
        self.chosen_by: dict[str, str] = {}

    def state_dict(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("scores", "step", "waited", "chosen_by")}

    def load_state_dict(self, state: dict[str, object]) -> None:
        vars(self).update(state)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Resolves a `monitor` or a `mode` of "auto"."""
        default_monitor = getattr(module, "monitor", "loss")
        self.monitor = self.monitor.removeprefix("validation/")
        if self.monitor == "auto":
            self.monitor = default_monitor
        if self.mode == "auto" and self.monitor == default_monitor:
            self.mode = getattr(module, "monitor_mode", "auto")
        if self.mode == "auto":
            self.mode = _infer_mode(self.monitor)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        scores = scores_of(trainer, "validation")
        if not scores:
            return
        if self.monitor not in scores:
            hint = suggestion(self.monitor, scores)
            raise UserError(f"checkpoint.monitor: there is no score {self.monitor!r}. {hint}")
        self.chosen_by = {"name": self.monitor, "mode": self.mode}
        if self.step is None or self._merit(scores) > self._merit(self.scores):
            self.scores = scores
            self.step = trainer.global_step
            self.waited = 0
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
        """Returns a key that is higher for better scores.

        Ties, which are common on a small split, go to the lower loss.
        """
        value = -scores[self.monitor] if self.mode == "min" else scores[self.monitor]
        if math.isnan(value):
            value = -math.inf
        return value, -scores.get("loss", 0)


def _infer_mode(name: str) -> str:
    """Returns "min" or "max", from the words in a score's name."""
    words = set(re.findall("[a-z0-9]+", name.lower()))
    for mode, known in MODES.items():
        if words.intersection(known.split()):
            return mode
    close = nearest(name, " ".join(MODES.values()).split(), cutoff=0.8)
    hint = f" Did you mean {close}?" if close else ""
    raise UserError(
        f"Is a lower {name} better, or a higher one? Set checkpoint.mode=min or max, or set the "
        f"Task's monitor_mode.{hint}"
    )
