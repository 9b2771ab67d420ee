"""Writes history.csv for every run, and builds the optional loggers. All continue on a resume.

A logger's config names one of the functions here. Each is given the run and the step to resume at.
"""

import importlib
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from lightning import Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only

from .. import ranks
from ..errors import UserError
from ..runs.config import Section
from ..runs.folder import RunFolder
from ..runs.instantiation import as_partial
from ..runs.raw_config import FREE_KEYS, LENGTH_KEYS, within
from ..table_files import write_table
from .position import steps_done


class History(DummyLogger):
    """Keeps a row for each logged step. It is written before each checkpoint, so it never lags.

    It is `trainer.logger` if no other logger is chosen, and then discards images and the like.
    """

    name = "history"

    def __init__(self, run: RunFolder, step: int) -> None:
        super().__init__()
        self.path = run.path / "history.csv"
        self.rows = {int(row["step"]): row for row in run.history if row["step"] <= step}

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = {name: float(value) for name, value in metrics.items() if name != "epoch"}
        if "epoch" in metrics:
            values = {"epoch": metrics["epoch"], **values}
        self.rows.setdefault(step or 0, {"step": step or 0}).update(values)

    def write(self) -> None:
        """Lightning calls `save` after each log, which is too often for rewriting the file."""
        rows = [self.rows[step] for step in sorted(self.rows)]
        names = dict.fromkeys(["step", *(name for row in rows for name in row)])
        columns = {name: [row.get(name) for row in rows] for name in names}
        write_table(self.path, [pa.table(columns)])


def tensorboard(run: RunFolder, step: int) -> Logger:
    # purge_step hides the points of an earlier attempt that came after its checkpoint.
    return TensorBoardLogger(
        run.path, "tensorboard", "", default_hp_metric=False, purge_step=step + 1
    )


class _FinishingWandbLogger(WandbLogger):
    """Finishes the run. Lightning leaves that to an exit handler that no child process calls."""

    @rank_zero_only
    def finalize(self, status: str) -> None:
        super().finalize(status)
        self.experiment.finish(exit_code=int(status == "failed"))


def wandb(run: RunFolder, step: int, **options: Any) -> Logger:
    identity = {"id": run.record["id"], "name": run.path.name, "resume": "allow"}
    return _FinishingWandbLogger(save_dir=run.path, **identity | options)


def mlflow(run: RunFolder, step: int, **options: Any) -> Logger:
    options.setdefault("run_name", run.path.name)
    logger = MLFlowLogger(run_id=run.record.get("mlflow_run_id"), **options)
    # MLflow may not know the stored run, for example if the tracking address has changed.
    if rank_zero_only(_is_unknown_to_mlflow)(logger, run):
        logger = MLFlowLogger(**options)
    rank_zero_only(lambda: run.update(mlflow_run_id=logger.run_id))()
    return logger


def _is_unknown_to_mlflow(logger: MLFlowLogger, run: RunFolder) -> bool:
    exceptions = importlib.import_module("mlflow.exceptions")  # The library is optional.

    if not run.record.get("mlflow_run_id"):
        return False
    try:
        return logger.experiment.get_run(logger.run_id).info.lifecycle_stage == "deleted"
    except exceptions.MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return True


def chosen_loggers(section: Section, run: RunFolder, step: int) -> list[Logger]:
    if not section:
        return []
    try:
        logger = as_partial(section)(run, step)
    except ModuleNotFoundError as error:
        raise UserError(f"The logger is not installed: {error}") from error
    if step == 0:
        # These settings come from the saved config, which holds no secrets.
        omitted = FREE_KEYS + LENGTH_KEYS
        logger.log_hyperparams({k: v for k, v in run.settings.items() if not within(k, omitted)})
    return [logger]


def log(trainer: Trainer, values: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({"epoch": trainer.current_epoch, **values}, steps_done(trainer))


def save_logs(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        ranks.on_rank_zero(logger.write if isinstance(logger, History) else logger.save)
