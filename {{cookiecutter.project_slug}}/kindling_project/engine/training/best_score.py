"""Follows validation: chooses the best checkpoint, and stops early."""

import math
import re
import time
from operator import itemgetter

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ..errors import UserError, nearest, suggestion
from ..modules.names import score_name
from ..runs.config import CheckpointSettings
from ..terminal import say, show_scores
from .loggers import log
from .position import steps_done
from .scores import Scores

#: These words in a score's name show which way it improves. If both modes match, "min" wins.
MODES = {
    "min": "loss error mse rmse mae perplexity wer cer",
    "max": "accuracy acc f1 auroc auc precision recall r2 map iou miou ndcg mrr dice "
    "bleu rouge1 rouge2 rougel",
}
#: After this many validations, one is printed only if the last line is this old.
FIRST_LINES = 5
QUIET_SECONDS = 10


class BestScore(Callback):
    """Logs each validation and notes the best. Stops after `patience` that do not improve on it."""

    def __init__(self, latest: Scores, settings: CheckpointSettings, patience: int | None) -> None:
        self.latest = latest
        self.monitor = settings.monitor
        self.mode = settings.mode
        self.keep_best = settings.keep_best
        self.patience = patience
        #: The scores of the best validation so far, and its step.
        self.scores: dict[str, float] = {}
        self.step: int | None = None
        #: The number of validations since the best one.
        self.waited = 0
        #: The name and the mode of the score that chose the best validation.
        self.chosen_by: dict[str, str] = {}
        #: The merit and the step of the `keep_best` best validations, with the best first.
        self.ranking: list[tuple[tuple[float, float], int]] = []
        #: The step of this process's latest validation.
        self.validated_at: int | None = None
        self.lines = 0
        self.said_at = 0.0

    def state_dict(self) -> dict[str, object]:
        names = ("scores", "step", "waited", "chosen_by", "ranking")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, object]) -> None:
        vars(self).update(state)

    def forget(self) -> None:
        """Makes the next validation the best."""
        self.step = None

    def scores_at(self, step: int) -> dict[str, float]:
        """Returns the validation scores of the weights at this step, if they were validated."""
        return self.latest.values if step == self.validated_at else {}

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Resolves a `monitor` or a `mode` of "auto"."""
        default, default_mode = _default_monitor(trainer, module)
        self.monitor = default if self.monitor == "auto" else score_name(self.monitor)
        if self.mode == "auto" and self.monitor == default:
            self.mode = default_mode
        if self.mode == "auto" and self.monitor != "auto":
            self.mode = _infer_mode(self.monitor)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        scores = self.latest.values
        if trainer.sanity_checking or not scores:
            return
        if self.monitor == "auto":
            self.monitor = "loss" if "loss" in scores else next(iter(scores))
        if self.mode == "auto":
            self.mode = _infer_mode(self.monitor)
        if self.monitor not in scores:
            hint = suggestion(self.monitor, scores)
            raise UserError(f"checkpoint.monitor: there is no score {self.monitor!r}. {hint}")
        self.chosen_by = {"name": self.monitor, "mode": self.mode}
        step = self.validated_at = steps_done(trainer)
        if self.step is None or self._merit(scores) > self._merit(self.scores):
            self.scores = scores
            self.step = step
            self.waited = 0
        else:
            self.waited += 1
        earlier = [entry for entry in self.ranking if entry[1] != step]
        ranked = sorted([*earlier, (self._merit(scores), step)], key=itemgetter(0), reverse=True)
        self.ranking = ranked[: self.keep_best]
        curves = {key: value for key, value in scores.items() if key.split("/")[-1] != "rows"}
        log(trainer, {f"validation/{key}": value for key, value in curves.items()})
        when = f"Epoch {trainer.current_epoch + 1}, step {step:,}"
        if trainer.max_steps > 0 and module.automatic_optimization:
            when += f" of {trainer.max_steps:,}"
        self.lines += 1
        if self.lines <= FIRST_LINES or time.monotonic() - self.said_at > QUIET_SECONDS:
            shown = show_scores(curves, dict(getattr(module, "score_titles", ())))
            say(f"{when}: validation {shown}" + ("" if self.waited else "  (best)"))
            self.said_at = time.monotonic()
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


def _default_monitor(trainer: Trainer, module: LightningModule) -> tuple[str, str]:
    """Returns the score and the mode that the module or a ModelCheckpoint names, or "auto"."""
    if monitor := getattr(module, "monitor", None):
        return score_name(monitor), getattr(module, "monitor_mode", "auto")
    stock = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    for callback in stock:
        if callback.monitor and re.search(r"(^|[/_])val", callback.monitor):
            return score_name(callback.monitor), callback.mode
    return "auto", "auto"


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
