"""Splits a user's batches among processes and micro-batches."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..batches.batch import Batch, Shard
from ..preprocessing.mapping import count_loss_terms


@dataclass(frozen=True)
class Layout:
    """How one loader's batches are shared out. Each of its batches is a global batch."""

    seed: int
    training: bool
    rank: int = 0
    world_size: int = 1
    micro_batches: int = 1
    #: The epoch, and the step within it, at which a resumed run continues.
    start: tuple[int, int] = (0, 0)
    #: Whether the module gets its batches without their shards, as any but a Task does.
    plain_batches: bool = False

    def begin(self, epoch: int) -> tuple[int, int]:
        """Returns the epoch to load and its first step, given the latest call of `set_epoch`."""
        # After a resume, Lightning starts the workers before it calls set_epoch.
        return max((epoch, 0), self.start) if self.training else (0, 0)

    def shards(self, first: int, terms: np.ndarray, epoch: int, step: int) -> Iterator[Shard]:
        """Yields this rank's shards of a batch, whose rows are numbered from `first`."""
        rows = np.arange(first, first + len(terms))
        parts = self.world_size * self.micro_batches
        for part in range(self.rank, parts, self.world_size):
            shard = Shard(rows, terms, (self.seed, epoch, step), part, parts)
            if self.training and len(shard.index) == 1 and len(rows) > 1:
                shard.double()
            yield shard


def token_counts(batch: object) -> np.ndarray | None:
    """Counts each row's labelled tokens, in a batch that is meant for a transformers model."""
    return count_loss_terms(dict(batch)) if isinstance(batch, Mapping) else None


def shard_batch(batch: object, shard: Shard) -> Batch:
    """Takes a shard's rows from a collated global batch, or all of it if it has no plain rows."""
    terms = token_counts(batch)
    if terms is not None and len(terms) == len(shard.batch):
        shard.weigh(terms)
    if shard.parts == 1:
        return Batch(batch, shard)
    try:
        return Batch(_take(batch, shard.place, len(shard.batch)), shard)
    except _NoRows:
        shard.take_whole()
        return Batch(batch, shard)


class _NoRows(Exception):
    """A part of the batch does not have one item for each row, along its first dimension."""


def _take(value: Any, places: np.ndarray, count: int) -> object:
    if isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (count,):
        return value[places]
    if isinstance(value, Mapping):
        taken: Any = copy.copy(value)
        taken.update({key: _take(item, places, count) for key, item in value.items()})
        return taken
    if not isinstance(value, list | tuple):
        raise _NoRows
    if len(value) != count:
        parts = [_take(item, places, count) for item in value]
    elif all(isinstance(item, str) for item in value):
        parts = [value[place] for place in places]
    else:  # It could be a list of rows, or a list of as many columns.
        raise _NoRows
    kind: Any = type(value)
    return kind(*parts) if hasattr(value, "_fields") else kind(parts)
