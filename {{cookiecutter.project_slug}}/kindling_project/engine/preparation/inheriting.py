"""Splits for a run that starts from another's weights. Arrays have an entry for each usable row.

A row that an earlier run trained on is never scored, and one that it held out stays held out. Only
new rows are split by the shares. A row that no split can take on those terms is left out.
"""

import numpy as np

from ..errors import UserError
from ..settings import SplitSettings
from ..sources.base import LEFT_OUT
from .lineage import BY_ID, Found, Lineage
from .splits import DROPPED, SPLITS, TEST, TRAIN, VALIDATION, Labels, make_splits

REASON = f"{LEFT_OUT}: to keep the rows of init_from apart"


def inherit_splits(
    given: np.ndarray,
    clusters: np.ndarray,
    labels: Labels,
    settings: SplitSettings,
    times: np.ndarray | None,
    found: Found,
) -> tuple[np.ndarray, list[str]]:
    """The splits, and warnings about whatever departs from the rule above."""
    pool, warnings = given == TRAIN, []
    shares = {VALIDATION: settings.validation, TEST: settings.test}
    to_make = [split for split, share in shares.items() if share and not (given == split).any()]
    if settings.folds:
        to_make = sorted({*to_make, VALIDATION if (given == TEST).any() else TEST})

    if times is None:
        splits = _at_random(given, clusters, labels, settings, found, to_make)
    else:
        splits = make_splits(given, clusters, labels, settings, times)
        latest = times[pool & found.trained].max(initial=-np.inf)
        splits[pool & (times <= latest)] = TRAIN

    # A row that the earlier run had in two given splits was scored there too, with a warning.
    leaked = ~pool & found.trained & (found.held_in == TRAIN) & ~found.guessed
    splits[leaked] = DROPPED

    for split in (VALIDATION, TEST):
        if (split in to_make or (given == split).any()) and not (splits == split).any():
            raise UserError(
                f"No row is left for the {SPLITS[split]} split, as the run of init_from trained on "
                f"them or on their groups. Add new rows, or set data.split.{SPLITS[split]}=0."
            )
    if count := int(((splits == TRAIN) & (found.held_in != TRAIN) & ~found.trained).sum()):
        cause = "later rows are held out now" if times is not None else "their split is not made"
        warnings.append(f"{count:,} rows that init_from held out are trained on, since {cause}.")
    return splits, warnings


def doubts(splits: np.ndarray, found: Found, lineage: Lineage) -> list[str]:
    """Says why it cannot be known that no validation or test row was trained on, if it cannot."""
    causes = list(lineage.caveats)
    if (lineage.table.inputs == BY_ID).any():
        causes.append("An earlier run's rows were matched only by their ids or their numbers.")
    if found.missing:
        causes.append(
            f"{found.missing:,} rows that an earlier run trained on were not found in this data. "
            "They may be here in another form."
        )
    scored = (splits == VALIDATION) | (splits == TEST)
    if not causes or not (scored & ((found.held_in == TRAIN) | found.guessed)).any():
        return []
    doubt = "It cannot be known whether init_from has trained on some validation or test rows."
    return [" ".join([doubt, *causes])]


def _at_random(
    given: np.ndarray,
    clusters: np.ndarray,
    labels: Labels,
    settings: SplitSettings,
    found: Found,
    to_make: list[int],
) -> np.ndarray:
    pool, splits = given == TRAIN, given.copy()
    near_trained = _highest_in_cluster((found.trained | found.tie_trained) & pool, clusters) > 0
    held_in = _highest_in_cluster(np.maximum(found.held_in, found.tie_held_in) * pool, clusters)
    for split in (VALIDATION, TEST):
        held = pool & ~near_trained & (held_in == split)
        if split in to_make:
            splits[held] = split
        elif (given == split).any():  # another split of that name has taken its place
            splits[held & (found.held_in == split) & ~found.guessed] = DROPPED
    # A held-out row may have gained a duplicate or a group among the trained rows.
    now_tied = pool & near_trained & (found.held_in != TRAIN) & ~found.trained & ~found.guessed
    splits[now_tied] = DROPPED

    new = pool & ~near_trained & (held_in == TRAIN)
    inherited = all((splits == split).any() for split in to_make)
    too_few = new.sum() * max(settings.validation, settings.test) < 1 and not settings.folds
    if not new.any() or (inherited and too_few):
        return splits
    chosen = new | ~pool
    try:
        splits[chosen] = make_splits(
            given[chosen], clusters[chosen], labels.within(chosen), settings
        )
    except UserError:
        if not inherited:  # otherwise the new rows are one group, and can all be trained on
            raise
    return splits


def _highest_in_cluster(values: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    highest = np.zeros(clusters.max() + 1, np.int8)
    np.maximum.at(highest, clusters, values)
    return highest[clusters]
