"""Checkpoint files: replaced atomically, and opened without running any code in them."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import torch
from lightning import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import nn

from ..errors import UserError
from ..files import replacing, writing
from ..modules import deferred, heads
from .folder import check_version, remove_shards
from .plain_values import plain_checkpoint, with_arrays
from .shards import SHARDS, with_saved_tensors

#: The entry that this project adds to Lightning's checkpoints.
ENTRY = "run"

#: The contents of a checkpoint file, such as `state_dict`, `global_step` and ENTRY.
Checkpoint = dict[str, Any]


#: The entries that only resuming needs. WeightAveraging adds the last two.
TRAINING_STATE = (
    "optimizer_states",
    "lr_schedulers",
    "callbacks",
    "current_model_state",
    "averaging_state",
)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, in plain types and with this project's ENTRY.

    Lightning's TorchCheckpointIO moves the file from the system's temporary folder, and ignores a
    PermissionError.

    Only rank 0 writes, so a failure is kept in `error` until all ranks can be told.
    """

    def __init__(self, datamodule_name: str, private: set[str]) -> None:
        #: Lightning gives the data module the checkpoint's entry of this name.
        self.datamodule_name = datamodule_name
        #: The arguments that came from the environment, and so may be secrets.
        self.private = private
        self.error: UserError | None = None
        #: The sharded checkpoints that are being written in the background.
        self.unfinished: dict[Path, Future[None]] = {}

    def describe_with(self, entry: Callable[[], dict[str, object]]) -> None:
        """Sets the function that makes ENTRY. No callback is asked when only weights are saved."""
        self.entry = entry

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: str | Path, storage_options: Checkpoint | None = None
    ) -> None:
        try:
            self.write(self.complete(checkpoint, storage_options), Path(path))
        except UserError as error:
            self.error = error

    def complete(self, checkpoint: Checkpoint, options: Checkpoint | None) -> Checkpoint:
        """Returns what the file is to hold."""
        if options and options["weights_only"]:
            checkpoint = {k: v for k, v in checkpoint.items() if k not in TRAINING_STATE}
        return plain_checkpoint(checkpoint, self.private) | {ENTRY: self.entry()}

    def write(self, checkpoint: Checkpoint, path: Path) -> None:
        with replacing(path) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch reports an incomplete write in this way.
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise
        with writing(path):
            remove_shards(path, but=checkpoint.get(SHARDS))

    def wait(self) -> None:
        """Returns when the sharded checkpoints that were begun are on the disk, or have failed."""
        for path in list(self.unfinished):
            self.unfinished.pop(path).result()

    @property
    def is_writing(self) -> bool:
        return not all(future.done() for future in self.unfinished.values())

    def load_checkpoint(
        self, path: str | Path, *args: object, mmap: bool = False, **kwargs: object
    ) -> Checkpoint:
        checkpoint = with_arrays(load(Path(path), mmap))
        epoch, step, _ = checkpoint[ENTRY]["position"]
        checkpoint.setdefault(self.datamodule_name, {}).update(epoch=epoch, step=step)
        return checkpoint


def checkpoint_io(trainer: Trainer) -> AtomicCheckpointIO:
    return cast(AtomicCheckpointIO, trainer.strategy.checkpoint_io)


def load(path: Path, mmap: bool = False) -> Checkpoint:
    """Reads a checkpoint onto the CPU. With `mmap`, tensors are read only when they are used.

    The tensors of a sharded checkpoint are then SavedTensors.
    """
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(
            f"{path} is absent, damaged or holds more than weights. Copy it again, or train in "
            "another run_dir. init_from=RUN starts from a run's best.ckpt."
        ) from error
    entry = saved.get(ENTRY, {})
    check_version(entry, path)
    if SHARDS in saved:
        saved = with_saved_tensors(saved, path, read=not mmap)
    if entry and "step" not in entry:  # Older checkpoints count only by Lightning's global_step.
        entry |= {"step": saved["global_step"], "batches": saved["global_step"], "ended": False}
        if "optimizer_states" in saved:  # This last.ckpt has the scores of best.ckpt.
            entry["validation"] = {}
    stats = entry.get("stats", {})
    if "habits" in stats:  # Older checkpoints store the dialect under this name.
        stats["dialect"] = stats.pop("habits")
    return saved


def load_entry(path: Path) -> dict[str, Any]:
    """Returns ENTRY, which has the data's `stats`, the `validation` scores and their `monitor`."""
    return load(path, mmap=True)[ENTRY]


def load_matching(module: nn.Module, path: Path, labels: list[str]) -> list[str]:
    """Loads the weights whose names and shapes fit, and returns the names of the others.

    The rows of a classifier's head are matched by label name, so `labels` may have another order.
    """
    checkpoint = load(path, mmap=True)
    saved = checkpoint["state_dict"]
    current = module.state_dict()
    if _adapters(saved) and _adapters(saved) != _adapters(current):
        raise UserError(
            f"init_from: {path} has LoRA adapters. Give this run the same model.lora_rank and "
            "model.lora_targets, or export that run and use the export as model.name."
        )
    needed = len(current) - len(_adapters(current))
    # A LoRA model's state dict lacks its base, and has the base's layers under another name.
    for key, parameter in module.named_parameters(remove_duplicate=False):
        plain = key.replace(".base_layer.", ".")
        if key not in current and (key in saved or plain in saved):
            if not parameter.is_floating_point():
                raise UserError(
                    "With model.base_bits, init_from takes only adapters. Export that run, and use "
                    "the export as model.name."
                )
            current[key], saved[key] = parameter, saved.get(key, saved.get(plain))
            needed += 1
    saved_labels = heads.label_names(checkpoint.get(ENTRY, {}).get("stats", {}))
    if saved_labels and labels and saved_labels != labels:
        model = getattr(module, "model", module)
        for name, first_row in heads.head_rows(model, len(labels)).items():
            key = name if model is module else f"model.{name}"
            head = current[key]
            expected_shape = (len(head) - len(labels) + len(saved_labels), *head.shape[1:])
            if key in saved and saved[key].shape == expected_shape:
                saved[key] = heads.reorder(saved[key][:], head, saved_labels, labels, first_row)
    fitting = {
        key: saved[key]
        for key, tensor in current.items()
        if key in saved and saved[key].shape == tensor.shape
    }
    if 2 * len(fitting) < needed:
        raise UserError(
            f"init_from: {path} is of another model. Use the model that it was trained with."
        )
    if any(deferred.source_of(parameter) is not None for parameter in module.parameters()):
        missing = deferred.load_later(module, fitting, strict=False)
    else:
        missing = module.load_state_dict(deferred.whole(fitting), strict=False).missing_keys
    return [key for key in missing if ".lora_" not in key]


def _adapters(state: dict[str, Any]) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in state.items() if ".lora_" in key}
