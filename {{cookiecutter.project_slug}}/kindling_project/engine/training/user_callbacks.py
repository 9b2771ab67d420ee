"""Fits the callbacks of `trainer.callbacks` into a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks as stock

from ..errors import UserError
from ..runs.folder import RunFolder
from ..terminal import say
from .best_score import BestScore

#: These keep some of their state outside the checkpoint.
NOT_RESUMABLE = (stock.ModelPruning, stock.StochasticWeightAveraging, stock.LearningRateFinder)


def fitted_callbacks(given: Any, run: RunFolder) -> list[Callback]:
    """Takes a list, a mapping by any names, or one callback. An entry of null is left out."""
    if isinstance(given, Mapping):
        given = list(given.values())
    callbacks = [each for each in (given if isinstance(given, list) else [given]) if each]
    for callback in callbacks:
        name = type(callback).__name__
        if not isinstance(callback, Callback):
            raise UserError(
                f"trainer.callbacks holds a {name}, which is not a lightning.Callback. Each entry "
                "needs a _target_. Import Callback from lightning, not from pytorch_lightning."
            )
        if isinstance(callback, stock.BatchSizeFinder):
            raise UserError(
                "BatchSizeFinder would make the result depend on the device's memory. Choose a "
                "batch size, and raise trainer.accumulate_grad_batches until it fits."
            )
        if isinstance(callback, stock.ModelCheckpoint):
            _keep_apart(callback, run)
        if isinstance(callback, NOT_RESUMABLE):
            say(f"Warning: a run with {name} does not resume exactly. Lightning cannot restore it.")
    return callbacks


def _keep_apart(callback: stock.ModelCheckpoint, run: RunFolder) -> None:
    """Gives a ModelCheckpoint a folder within the run, where it cannot replace the run's own."""
    if callback.dirpath is None:
        callback.dirpath = str((run.path / "model_checkpoints").resolve())
    elif Path(callback.dirpath) == run.last.parent.resolve():
        raise UserError(f"The run keeps its own files in {callback.dirpath}. Leave out dirpath.")


def has_test_hooks(callback: Callback) -> bool:
    """Says whether a callback takes part in testing."""
    hooks = [name for name in vars(Callback) if name.startswith("on_test_")]
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)
        for name in hooks
    )


def in_order(own: list[Callback], users: list[Callback], best: BestScore) -> list[Callback]:
    """Puts the user's callbacks last, except that SWA must have finished before the last save."""
    averaging = [each for each in users if isinstance(each, stock.StochasticWeightAveraging)]
    others = [each for each in users if each not in averaging]
    return [*averaging, *([_KeepAverage(best)] if averaging else []), *own, *others]


class _KeepAverage(Callback):
    """Validates the weights that SWA loads as training ends, and makes them the best checkpoint."""

    def __init__(self, best: BestScore) -> None:
        self.best = best

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.best.forget()
        trainer.should_stop = trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True
