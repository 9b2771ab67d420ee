"""Makes the splits that the data lacks. Whole groups move, and classes keep their proportions.

Groups are sorted by their rarest class, then by their make-up and size, then at random. They are
picked from that order at even intervals. That one rule stratifies single rows, multi-label rows and
groups alike. It needs only a sort, where scikit-learn's StratifiedGroupKFold loops over the groups
in Python.
"""

from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..settings import SplitSettings
from ..sources.base import LEFT_OUT
from .duplicates import number

SPLITS = ("train", "validation", "test", "dropped")
TRAIN, VALIDATION, TEST, DROPPED = range(4)
#: The reason for the rows that `split_groups_by_time` drops.
STRADDLES = f"{LEFT_OUT}: its group began before a cut in time"


class Labels(NamedTuple):
    """Row `rows[i]` has the class `classes[i]`. A row may have several, or none."""

    rows: np.ndarray
    classes: np.ndarray

    def within(self, chosen: np.ndarray) -> "Labels":
        """Returns the labels of the rows that a mask chooses, with those rows numbered from 0."""
        kept = chosen[self.rows]
        return Labels((np.cumsum(chosen) - 1)[self.rows[kept]], self.classes[kept])

    def rarest(self, count: int) -> np.ndarray:
        """Returns the rarest class of each of `count` rows as a rank from 0, or -1 for no class."""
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
    splits = given.copy()
    total = int((given == TRAIN).sum())
    generator = np.random.default_rng(settings.seed)
    folds = settings.folds
    for split, fraction in ((TEST, settings.test), (VALIDATION, settings.validation)):
        if (given == split).any() or not (fraction or folds):
            continue
        pool = splits == TRAIN
        members = number(groups[pool])
        pool_labels = labels.within(pool)
        wanted = total / folds if folds else total * fraction
        if times is not None:
            # Groups are ignored, as the same input at another time is another observation.
            count = int(np.clip(round(wanted), 1, pool.sum()))
            held = times[pool] >= np.sort(times[pool])[-count]
        elif folds:
            order = _order_groups(members, pool_labels, generator)
            held = np.isin(members, order[settings.fold :: folds])
            folds = None  # Only one split is a fold.
        else:
            order = _order_groups(members, pool_labels, generator)
            held = _pick_evenly(order, members, pool_labels, wanted, generator)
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


def split_groups_by_time(
    given: np.ndarray, groups: np.ndarray, settings: SplitSettings, times: np.ndarray | None
) -> np.ndarray:
    """Holds out the groups that begin last. An earlier group's rows after that cut are dropped.

    No group is then in two splits, and no row is trained on that is later than a held-out one.
    """
    assert times is not None
    groups = number(groups)
    starts = np.full(groups.max() + 1, np.inf)
    np.minimum.at(starts, groups, times)
    no_labels = Labels(np.zeros(0, int), np.zeros(0, int))
    advice = (
        "With data.split.by=time, a held-out group must begin after the training rows end, and "
        "too few groups do. Leave out data.columns.group, or split at random."
    )
    try:
        splits = make_splits(given, groups, no_labels, settings, starts[groups])
    except UserError as error:
        raise UserError(advice) from error
    for split in (TEST, VALIDATION):
        cut = times[(splits == split) & (given == TRAIN)].min(initial=np.inf)
        splits[(given == TRAIN) & (splits < split) & (times >= cut)] = DROPPED
    if 2 * (splits == DROPPED).sum() > len(splits):
        raise UserError(advice)
    return splits


def _order_groups(groups: np.ndarray, labels: Labels, generator: np.random.Generator) -> np.ndarray:
    """Returns the groups' numbers in the order that this module's docstring describes."""
    sizes = np.bincount(groups)
    rarest_of_row = labels.rarest(len(groups))
    rarest = Labels(groups[labels.rows], labels.classes).rarest(len(sizes))
    purity = np.round(4 * np.bincount(groups, rarest_of_row == rarest[groups]) / sizes)
    # This sum tells apart single rows that have the same rarest class and differ in the others.
    others = np.bincount(groups[labels.rows], labels.classes, len(sizes)) * (sizes == 1)
    # Sizes are rounded to powers of two. Otherwise all seeds would give nearly the same split.
    shuffled = generator.permutation(len(sizes))
    keys = [key[shuffled] for key in (others, np.floor(np.log2(sizes)), purity, rarest)]
    return shuffled[np.lexsort(keys)]


def _pick_evenly(
    order: np.ndarray,
    groups: np.ndarray,
    labels: Labels,
    wanted: float,
    generator: np.random.Generator,
) -> np.ndarray:
    """Returns a mask of about `wanted` rows, which leaves every class some rows outside it."""
    sizes = np.bincount(groups)
    counts = np.bincount(labels.classes)
    label_groups = groups[labels.rows]
    # For each class, this is one of the groups that have it.
    some_group = np.zeros(len(counts), int)
    some_group[labels.classes] = label_groups
    in_one_group = np.bincount(labels.classes, label_groups == some_group[labels.classes]) == counts
    order = order[~np.isin(order, some_group[in_one_group & (counts > 0)])]
    if not len(order):
        return np.zeros(len(groups), bool)
    order = order[sizes[order] <= max(2 * wanted, np.median(sizes[order]))]
    count = int(np.clip(round(wanted / sizes[order].mean()), 1, len(order)))
    held = np.zeros(len(sizes), bool)
    positions = (np.arange(count) + generator.random()) * len(order) / count
    held[order[positions.astype(int)]] = True
    emptied = (np.bincount(labels.classes, ~held[label_groups]) == 0) & (counts > 0)
    held[some_group[emptied]] = False
    return held[groups]
