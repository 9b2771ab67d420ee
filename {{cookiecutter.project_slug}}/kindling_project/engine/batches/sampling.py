"""The batch plan: an epoch's global batches are a pure function of the seed and the epoch.

Every process computes the same plan and takes its own shard of each batch. So one device and eight
see the same batches, and a run can resume on either from two integers, the epoch and the step.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler


class Shard:
    """One process's part of a global batch, or of one accumulation round within it.

    `weight` times the mean loss over these rows, averaged over all processes and micro_batches, is the
    mean loss over the global batch. A shard with no rows of its own is filler: it holds a borrowed
    row, so that all processes run the same collectives, and its weight and loss_terms are 0.
    """

    __slots__ = ("batch", "index", "loss_terms", "place", "seed", "weight")

    def __init__(
        self,
        batch: np.ndarray,
        loss_terms: np.ndarray,
        seed: tuple[int, ...],
        part: int,
        parts: int,
    ) -> None:
        self.batch, self.seed = batch, seed
        self.place = np.arange(part, len(batch), parts)
        self.loss_terms = float(loss_terms[part::parts].sum())
        self.weight = self.loss_terms * parts / max(float(loss_terms.sum()), 1.0)
        if not len(self.place):
            self.place = np.zeros(1, int)
        self.index = batch[self.place]

    @property
    def filler(self) -> bool:
        return not self.loss_terms

    def double(self) -> None:
        """Repeats the rows, which changes no mean. BatchNorm cannot train on a single row."""
        self.place, self.index = self.place.repeat(2), self.index.repeat(2)


class BatchPlan(DistributedSampler):
    """Yields this rank's Shards: `micro_batches` of them for each optimizer step.

    `strata` turns on balanced sampling. It gives each row the class that it is drawn for.
    """

    def __init__(
        self,
        rows: np.ndarray,
        batch_size: int,
        *,
        training: bool,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        micro_batches: int = 1,
        loss_terms: np.ndarray | None = None,
        strata: np.ndarray | None = None,
        visit_all: bool = False,
        start: tuple[int, int] = (0, 0),
    ) -> None:
        sized: Any = rows
        super().__init__(sized, world_size, rank, shuffle=training, seed=seed)
        self.rows, self.batch_size, self.micro_batches, self.start = (
            rows,
            batch_size,
            micro_batches,
            start,
        )
        self.loss_terms = loss_terms
        self.classes: list[np.ndarray] = []
        self.epoch_rows = len(rows)
        if strata is not None:
            order = np.argsort(strata, kind="stable")
            self.classes = np.split(rows[order], np.flatnonzero(np.diff(strata[order])) + 1)
            if visit_all:
                self.epoch_rows = len(self.classes) * max(map(len, self.classes))

    @property
    def steps(self) -> int:
        return math.ceil(self.epoch_rows / self.batch_size)

    def __len__(self) -> int:
        return (
            self.steps * self.micro_batches
        )  # also in a resumed epoch: Lightning counts what is done

    def order(self, epoch: int) -> np.ndarray:
        """The epoch's rows, in the order that all processes together take them."""
        if not self.shuffle:
            return self.rows
        generator = np.random.default_rng((self.seed, epoch))
        if not self.classes:
            return generator.permutation(self.rows)
        # Equal numbers from each class. No row is repeated before its class is used up.
        each = math.ceil(self.epoch_rows / len(self.classes))
        drawn = [np.resize(generator.permutation(members), each) for members in self.classes]
        return generator.permutation(np.concatenate(drawn))[: self.epoch_rows]

    def __iter__(self) -> Iterator[Shard]:  # type: ignore[override]
        # After a resume, Lightning starts the workers before it calls set_epoch.
        epoch, first = max((self.epoch, 0), self.start) if self.shuffle else (0, 0)
        order = self.order(epoch)
        ones = np.ones(min(self.batch_size, self.epoch_rows))
        parts = self.num_replicas * self.micro_batches
        for step in range(first, self.steps):
            batch = order[step * self.batch_size : (step + 1) * self.batch_size]
            loss_terms = ones[: len(batch)] if self.loss_terms is None else self.loss_terms[batch]
            seed = (self.seed if self.shuffle else 0, epoch, step, 1)
            for part in range(self.rank, parts, self.num_replicas):
                shard = Shard(batch, loss_terms, seed, part, parts)
                if self.shuffle and len(shard.index) == 1 and self.batch_size >= 2 * parts:
                    shard.double()
                yield shard
