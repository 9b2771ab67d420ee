"""Converts a run's position into the loop counters of a Lightning checkpoint.

Lightning's counters depend on the hook that saved them, and some of their states skip an epoch or a
validation on resuming. So a checkpoint holds a Position. On loading, the counters are written from
it, in one of the two states that resume exactly. This also lets the number of micro-batches change.
"""

from typing import Any, NamedTuple

from lightning import Trainer


class Position(NamedTuple):
    epoch: int = 0
    #: The global batches that are done within the epoch.
    step: int = 0
    #: Whether the validation after the last of these steps was cut short.
    validation_due: bool = False


def steps_done(trainer: Trainer) -> int:
    """Returns the run's step, which history.csv and the messages count in.

    It is `global_step`, except under manual optimisation. There `global_step` grows with each
    optimizer's step, or not at all, so the batches are counted instead.
    """
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return batches_done(trainer)


def batches_done(trainer: Trainer) -> int:
    """Counts the micro-batches that have been trained on, over all epochs."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]


def write_counters(
    checkpoint: dict[str, Any], position: Position, batches: int, micro_batches: int
) -> None:
    """`batches` is the number of global batches that are done, over all epochs."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs_begun = position.epoch + 1 if position.step > 0 else position.epoch
    epochs = _counts(epochs_begun, position.epoch)
    loop["epoch_progress"] = {"total": epochs, "current": epochs}
    done = batches * micro_batches
    in_epoch = position.step * micro_batches
    loop["epoch_loop.batch_progress"] = {
        "total": _counts(done, done),
        "current": _counts(in_epoch, in_epoch),
        "is_last_batch": False,
    }
    loop["epoch_loop.val_loop.batch_progress"] = {
        "total": _counts(int(position.validation_due), 0),
        "current": _counts(0, 0),
        "is_last_batch": False,
    }


def _counts(begun: int, ended: int) -> dict[str, int]:
    return {"ready": begun, "started": begun, "processed": ended, "completed": ended}
