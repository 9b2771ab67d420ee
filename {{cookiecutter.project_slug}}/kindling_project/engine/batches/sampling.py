"""The batch plan: an epoch's global batches are a pure function of the seed and the epoch.

Every process computes the same plan and takes its own share of each batch. So one device and eight
see the same batches, and a run can resume on either from two integers, the epoch and the step.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler


class Share:
    """One process's part of a global batch, or of one accumulation round within it.

    `weight` times the mean loss over these rows, averaged over all processes and rounds, is the
    mean loss over the global batch. A share with no rows of its own is filler: it holds a borrowed
    row, so that all processes run the same collectives, and its weight and units are 0.
    """

    __slots__ = ("batch", "index", "place", "seed", "units", "weight")

    def __init__(
        self, batch: np.ndarray, units: np.ndarray, seed: tuple[int, ...], part: int, parts: int
    ) -> None:
        self.batch, self.seed = batch, seed
        self.place = np.arange(part, len(batch), parts)
        self.units = float(units[part::parts].sum())
        self.weight = self.units * parts / max(float(units.sum()), 1.0)
        if not len(self.place):
            self.place = np.zeros(1, int)
        self.index = batch[self.place]

    @property
    def filler(self) -> bool:
        return not self.units

    def double(self) -> None:
        """Repeats the rows, which changes no mean. BatchNorm cannot train on a single row."""
        self.place, self.index = self.place.repeat(2), self.index.repeat(2)


class BatchPlan(DistributedSampler):
    """Yields this rank's Shares: `rounds` of them for each optimizer step.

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
        rounds: int = 1,
        units: np.ndarray | None = None,
        strata: np.ndarray | None = None,
        visit_all: bool = False,
        start: tuple[int, int] = (0, 0),
    ) -> None:
        sized: Any = rows
        super().__init__(sized, world_size, rank, shuffle=training, seed=seed)
        self.rows, self.batch_size, self.rounds, self.start = rows, batch_size, rounds, start
        self.units = units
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
        return self.steps * self.rounds  # also in a resumed epoch: Lightning counts what is done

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

    def __iter__(self) -> Iterator[Share]:  # type: ignore[override]
        # After a resume, Lightning starts the workers before it calls set_epoch.
        epoch, first = max((self.epoch, 0), self.start) if self.shuffle else (0, 0)
        order = self.order(epoch)
        ones = np.ones(min(self.batch_size, self.epoch_rows))
        parts = self.num_replicas * self.rounds
        for step in range(first, self.steps):
            batch = order[step * self.batch_size : (step + 1) * self.batch_size]
            units = ones[: len(batch)] if self.units is None else self.units[batch]
            seed = (self.seed if self.shuffle else 0, epoch, step, 1)
            for part in range(self.rank, parts, self.num_replicas):
                share = Share(batch, units, seed, part, parts)
                if self.shuffle and len(share.index) == 1 and self.batch_size >= 2 * parts:
                    share.double()
                yield share
