"""The batch plan, which makes an epoch's global batches a pure function of the seed and the epoch.

Every process computes the same plan, and takes its own shard of each batch. One device and eight
therefore see the same batches, and a run can resume on either from the epoch and the step alone.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from .batch import Shard


class BatchPlan(DistributedSampler):
    """Yields this rank's shards, one for each micro-batch.

    `rows` holds the example numbers of a split, and `loss_terms` has an entry for every example.
    `strata` turns on balanced sampling, and gives each of the rows the class that it counts for.
    `start` is the epoch and the step within it at which a resumed run continues.
    """

    def __init__(
        self,
        rows: np.ndarray,
        batch_size: int,
        *,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        micro_batches: int = 1,
        loss_terms: np.ndarray | None = None,
        strata: np.ndarray | None = None,
        visit_all: bool = False,
        start: tuple[int, int] = (0, 0),
    ) -> None:
        dataset: Any = rows  # The base class only takes its length.
        super().__init__(dataset, world_size, rank, shuffle=True, seed=seed)
        self.rows = rows
        self.batch_size = batch_size
        self.micro_batches = micro_batches
        self.loss_terms = loss_terms
        self.start = start
        self.classes: list[np.ndarray] = []
        self.epoch_rows = len(rows)
        if strata is not None:
            order = np.argsort(strata, kind="stable")
            self.classes = np.split(rows[order], np.flatnonzero(np.diff(strata[order])) + 1)
            if visit_all:
                self.epoch_rows = len(self.classes) * max(map(len, self.classes))

    @property
    def steps(self) -> int:
        """The number of global batches in an epoch."""
        return math.ceil(self.epoch_rows / self.batch_size)

    def __len__(self) -> int:
        # A resumed epoch has its full length too, as Lightning counts the batches that are done.
        return self.steps * self.micro_batches

    def order(self, epoch: int) -> np.ndarray:
        """Returns the epoch's rows, in the order in which the global batches take them."""
        generator = np.random.default_rng((self.seed, epoch))
        if not self.classes:
            return generator.permutation(self.rows)
        # Each class gives equally many rows. No row is repeated before its class is used up.
        each = math.ceil(self.epoch_rows / len(self.classes))
        drawn = [np.resize(generator.permutation(members), each) for members in self.classes]
        return generator.permutation(np.concatenate(drawn))[: self.epoch_rows]

    def __iter__(self) -> Iterator[Shard]:  # type: ignore[override]
        # After a resume, Lightning starts the workers before it calls set_epoch.
        epoch, first_step = max((self.epoch, 0), self.start)
        order = self.order(epoch)
        ones = np.ones(min(self.batch_size, self.epoch_rows))
        parts = self.num_replicas * self.micro_batches
        for step in range(first_step, self.steps):
            batch = order[step * self.batch_size : (step + 1) * self.batch_size]
            terms = ones[: len(batch)] if self.loss_terms is None else self.loss_terms[batch]
            seed = (self.seed, epoch, step, 1)
            for part in range(self.rank, parts, self.num_replicas):
                shard = Shard(batch, terms, seed, part, parts)
                if len(shard.index) == 1 and self.batch_size >= 2 * parts:
                    shard.double()
                yield shard
