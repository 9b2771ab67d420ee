"""Gets the scores of an evaluation: those of a Task, or what an ordinary module logged."""

from lightning import Callback, LightningModule, Trainer

from .. import ranks
from ..modules.names import score_name
from ..modules.task import BaseTask


class Scores(Callback):
    """Holds the latest evaluation's scores. It must come before the callbacks that read them."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}

    def _start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.before = dict(trainer.callback_metrics)

    def _end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, BaseTask):
            self.values = pl_module.scores
            return
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        # Lightning keeps all metrics in one dictionary. This evaluation's are the new objects.
        logged = {
            name: float(value)
            for name, value in trainer.callback_metrics.items()
            if value is not self.before.get(name)
        }
        # With on_step=True, Lightning lists each score a second time, with _epoch after its name.
        scores = {
            score_name(name, loaders): value
            for name, value in logged.items()
            if "_epoch" not in name or "".join(name.rsplit("_epoch", 1)) not in logged
        }
        self.values = ranks.on_rank_zero(lambda: scores)

    on_validation_start = on_test_start = _start
    on_validation_end = on_test_end = _end


def scores_of(trainer: Trainer) -> dict[str, float]:
    """Returns the scores of a Trainer's latest evaluation."""
    return next(each.values for each in trainer.callbacks if isinstance(each, Scores))  # type: ignore[attr-defined]
