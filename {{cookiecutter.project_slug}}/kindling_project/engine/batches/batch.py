"""One process's part of a global batch, and the batch that is made from it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data._utils.pin_memory import pin_memory

from .. import ranks

#: A batch of this size is copied to the GPU on a stream of its own.
OVERLAP_BYTES = 1 << 20


class Shard:
    """The rows of a global batch that one process gets for one micro-batch.

    Multiply each shard's mean loss by its `weight`, and average over all processes and
    micro-batches. The result is the mean loss of the global batch, however unevenly it divides.

    A shard with no rows of its own is a filler. It borrows a row, so that all processes run the
    same collectives, and its weight is 0.
    """

    #: Whether every process has all rows of the batch, because it could not be split.
    is_whole = False
    #: Whether the rows at some of its places may have been dropped, as they are in a stream.
    may_lack_rows = False

    def __init__(
        self, batch: np.ndarray, terms: np.ndarray, seed: tuple[int, ...], part: int, parts: int
    ) -> None:
        #: The example numbers of the whole global batch.
        self.batch = batch
        self.seed = seed
        self.part = part
        self.parts = parts
        self.is_filler = part >= len(batch)
        #: The positions of this shard's rows in the global batch, and their example numbers.
        self.place = np.zeros(1, int) if self.is_filler else np.arange(part, len(batch), parts)
        self.index = batch[self.place]
        #: How many of the global batch's rows this shard stands for.
        self.rows = len(range(part, len(batch), parts))
        self.weigh(terms)

    def weigh(self, terms: np.ndarray) -> None:
        """Sets the weight, given the number of loss terms in each row of the global batch."""
        self.row_terms = terms[self.part :: self.parts]
        self.loss_terms = float(self.row_terms.sum())
        self.weight = self.loss_terms * self.parts / max(float(terms.sum()), 1.0)

    def double(self) -> None:
        """Repeats every row, since BatchNorm cannot train on a single one. No mean changes."""
        self.place = self.place.repeat(2)
        self.index = self.index.repeat(2)

    def take_range(self, first: int, count: int) -> None:
        """Takes consecutive rows, as when each process has loaded a batch of its own."""
        self.is_filler = count == 0
        self.place = self.index = np.arange(first, first + count)
        self.rows = count
        self.weight = count * self.parts / len(self.batch)

    def take_whole(self) -> None:
        """Takes every row. All parts then compute the same loss, and the first has the outputs."""
        self.is_whole = True
        self.is_filler = self.part > 0
        self.place = np.arange(len(self.batch))
        self.index = self.batch
        self.row_terms = np.ones(len(self.batch))
        self.loss_terms = float(len(self.batch))
        self.weight = 1.0


def side_by_side(count: int) -> Shard | None:
    """Makes a shard of the `count` rows that this process has loaded by itself. All ranks call it.

    It returns None if no process has any rows.
    """
    counts = ranks.all_gather(count)
    if not any(counts):
        return None
    rows = np.arange(sum(counts))
    shard = Shard(rows, np.ones(len(rows)), (), ranks.rank(), ranks.world_size())
    shard.take_range(sum(counts[: ranks.rank()]), count)
    return shard


@dataclass(init=False)
class Batch:
    """What `collate` returned, with the shard that it was made from. Indexing reaches `inputs`."""

    # The shard is no field of the dataclass, because Lightning searches the fields for tensors.
    inputs: Any

    def __init__(self, inputs: object, shard: Shard) -> None:
        self.inputs = inputs
        self.shard = shard

    def __getitem__(self, key: str | int) -> Any:
        return self.inputs[key]

    def to(self, device: torch.device) -> "Batch":
        if device.type != "cuda" or _size(self.inputs) < OVERLAP_BYTES:
            return Batch(move_data_to_device(self.inputs, device), self.shard)
        # Python runs ahead of the GPU, so this copy overlaps with the previous batch's step.
        computing, copying = torch.cuda.current_stream(device), _copying_stream(device)
        with torch.cuda.stream(copying):
            inputs = move_data_to_device(self.inputs, device)
        computing.wait_stream(copying)
        apply_to_collection(inputs, Tensor, lambda tensor: tensor.record_stream(computing))
        return Batch(inputs, self.shard)

    def pin_memory(self) -> "Batch":
        return Batch(pin_memory(self.inputs), self.shard)


def _size(inputs: object) -> int:
    """Counts the bytes of a plain dictionary's tensors. Other batches may hide some of theirs."""
    values = inputs.values() if type(inputs) is dict else []
    is_plain = all(isinstance(value, Tensor | list | int) for value in values)
    return sum(value.nbytes for value in values if isinstance(value, Tensor)) if is_plain else 0


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def unpack(batch: object) -> tuple[Any, Shard | None]:
    """Returns the inputs and the shard. A batch from a plain DataLoader has no shard."""
    if isinstance(batch, Batch):
        return batch.inputs, batch.shard
    return batch, None
