"""Sends what a module logs with `self.log` to the loggers, on the run's own steps.

Lightning numbers the same step one lower, and numbers a test's scores 0.
"""

from collections.abc import Mapping
from functools import partial

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ..modules.names import without_split
from ..modules.task import BaseTask
from .loggers import History
from .position import steps_done
from .scores import scores_of


class ModuleLogs(Callback):
    """A test has no steps of its own, so its Trainer needs the run's `last_step`."""

    def __init__(self, last_step: int | None = None) -> None:
        self.last_step = last_step

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        trainer._logger_connector.log_metrics = partial(self._log, trainer)  # type: ignore[method-assign]

    def _log(
        self, trainer: Trainer, metrics: Mapping[str, Tensor], step: int | None = None
    ) -> None:
        """Lightning gives a `step` only for evaluation batches, which it counts separately."""
        values = {name: float(value) for name, value in metrics.items()}
        if trainer.training and isinstance(task := trainer.lightning_module, BaseTask):
            for name in task.scalars:  # Curves logs these, as means over all processes.
                values.pop(f"train/{name}", None)
        run_step = steps_done(trainer) if self.last_step is None else self.last_step
        if step is None:
            step = int(values.pop("step", run_step))
        if not values:
            return
        for logger in trainer.loggers:
            if not isinstance(logger, History):
                logger.log_metrics(values, step)
            elif trainer.training:  # BestScore writes the validation scores to the history.
                columns = {f"train/{without_split(name)}": value for name, value in values.items()}
                if trainer.lightning_module.automatic_optimization:
                    columns.pop("train/loss", None)  # The run's own is exact on any devices.
                logger.log_metrics({"epoch": trainer.current_epoch, **columns}, run_step)

    def on_test_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Also logs the scores under their names in metrics.json, if those are other names."""
        scores = {f"test/{name}": value for name, value in scores_of(trainer).items()}
        missing = {k: v for k, v in scores.items() if k not in trainer.logged_metrics}
        for logger in trainer.loggers if missing else []:
            logger.log_metrics(missing, self.last_step)
