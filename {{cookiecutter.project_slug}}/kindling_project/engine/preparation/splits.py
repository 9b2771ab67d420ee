"""Makes the splits that the data lacks. Whole groups move, and classes keep their proportions.

Groups are lined up by their rarest class, then by make-up and size, then at random, and picked at
even intervals. That one rule stratifies single rows, multi-label rows and groups alike, and needs
only a sort where scikit-learn's StratifiedGroupKFold loops over the groups in Python.
"""

from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..settings import SplitSettings
from .duplicates import number

SPLITS = ("train", "validation", "test", "dropped")
TRAIN, VALIDATION, TEST, DROPPED = range(4)


class Labels(NamedTuple):
    """Row `rows[i]` has the class `classes[i]`. A row may have several, or none."""

    rows: np.ndarray
    classes: np.ndarray

    def within(self, chosen: np.ndarray) -> "Labels":
        """The labels of the rows that a mask chooses, with those rows numbered from 0."""
        kept = chosen[self.rows]
        return Labels((np.cumsum(chosen) - 1)[self.rows[kept]], self.classes[kept])

    def rarest(self, count: int) -> np.ndarray:
        """For each of `count` rows its rarest class, as a rank from 0, or -1 for no class."""
        rank = np.argsort(np.argsort(np.bincount(self.classes), kind="stable"))
        result = np.full(count, len(rank))
        np.minimum.at(result, self.rows, rank[self.classes])
        return np.where(result == len(rank), -1, result)


def make_splits(
    given: np.ndarray,
    groups: np.ndarray,
    labels: Labels,
    settings: SplitSettings,
    times: np.ndarray | None = None,
) -> np.ndarray:
    """Moves some of the rows given as TRAIN to each split that has no rows yet."""
    splits, total = given.copy(), int((given == TRAIN).sum())
    generator = np.random.default_rng(settings.seed)
    folds = settings.folds
    for split, share in ((TEST, settings.test), (VALIDATION, settings.validation)):
        if (given == split).any() or not (share or folds):
            continue
        pool = splits == TRAIN
        members, pool_labels = number(groups[pool]), labels.within(pool)
        wanted = total / folds if folds else total * share
        if times is not None:  # the same input at another time is another observation
            held = times[pool] >= np.sort(times[pool])[-int(np.clip(round(wanted), 1, pool.sum()))]
        elif folds:
            line = _line_up(members, pool_labels, generator)
            held, folds = np.isin(members, line[settings.fold :: folds]), None
        else:
            line = _line_up(members, pool_labels, generator)
            held = _evenly(line, members, pool_labels, wanted, generator)
        if not held.any() or held.all() or held.sum() > max(3 * wanted, pool.sum() / 2):
            raise UserError(
                f"Cannot make a {SPLITS[split]} split of about {wanted:,.0f} rows: the "
                f"{pool.sum():,} rows form only {len(np.unique(members)):,} groups or sets of "
                "duplicates, and each class keeps one for training. Add data, give "
                f"data.{SPLITS[split]}_path, or set data.split.{SPLITS[split]}=0. If equal rows "
                "are separate observations, set data.split.duplicates_together=false."
            )
        splits[np.flatnonzero(pool)[held]] = split
    if folds:
        raise UserError("data.split.folds has no split to make: validation and test are given.")
    return splits


def _line_up(groups: np.ndarray, labels: Labels, generator: np.random.Generator) -> np.ndarray:
    sizes = np.bincount(groups)
    of_row = labels.rarest(len(groups))
    rarest = Labels(groups[labels.rows], labels.classes).rarest(len(sizes))
    purity = np.round(4 * np.bincount(groups, of_row == rarest[groups]) / sizes)
    others = np.bincount(groups[labels.rows], labels.classes, len(sizes)) * (sizes == 1)
    # Sizes count by powers of two only, or one seed's split would be nearly every seed's.
    shuffled = generator.permutation(len(sizes))
    keys = [key[shuffled] for key in (others, np.floor(np.log2(sizes)), purity, rarest)]
    return shuffled[np.lexsort(keys)]


def _evenly(
    line: np.ndarray,
    groups: np.ndarray,
    labels: Labels,
    wanted: float,
    generator: np.random.Generator,
) -> np.ndarray:
    """A mask of about `wanted` rows, which leaves every class some rows outside it."""
    sizes, counts = np.bincount(groups), np.bincount(labels.classes)
    owners = groups[labels.rows]
    some_owner = np.zeros(len(counts), int)
    some_owner[labels.classes] = owners
    sole = np.bincount(labels.classes, owners == some_owner[labels.classes]) == counts
    line = line[~np.isin(line, some_owner[sole & (counts > 0)])]
    if not len(line):
        return np.zeros(len(groups), bool)
    line = line[sizes[line] <= max(2 * wanted, np.median(sizes[line]))]
    count = int(np.clip(round(wanted / sizes[line].mean()), 1, len(line)))
    held = np.zeros(len(sizes), bool)
    held[line[((np.arange(count) + generator.random()) * len(line) / count).astype(int)]] = True
    emptied = (np.bincount(labels.classes, ~held[owners]) == 0) & (counts > 0)
    held[some_owner[emptied]] = False
    return held[groups]
