"""Makes the splits of a run that starts from another run's weights.

A row that an earlier run trained on is never scored, and one that it held out stays held out. Only
new rows are split by the configured fractions. A row that no split can take on those terms is left
out. Every array here has one entry for each usable row.
"""

import numpy as np

from ..errors import UserError
from ..settings import SplitSettings
from ..sources.base import LEFT_OUT
from .lineage import BY_ID, Lineage, RowHistory
from .splits import DROPPED, SPLITS, TEST, TRAIN, VALIDATION, Labels, make_splits

REASON = f"{LEFT_OUT}: to keep the rows of init_from apart"


def inherit_splits(
    given: np.ndarray,
    clusters: np.ndarray,
    labels: Labels,
    settings: SplitSettings,
    times: np.ndarray | None,
    history: RowHistory,
) -> tuple[np.ndarray, list[str]]:
    """Returns the splits, and warnings about whatever departs from the rule above."""
    pool = given == TRAIN
    fractions = {VALIDATION: settings.validation, TEST: settings.test}
    to_make = [
        split for split, fraction in fractions.items() if fraction and not (given == split).any()
    ]
    if settings.folds:
        to_make = sorted({*to_make, VALIDATION if (given == TEST).any() else TEST})

    if times is None:
        splits = _at_random(given, clusters, labels, settings, history, to_make)
    else:
        splits = make_splits(given, clusters, labels, settings, times)
        latest = times[pool & history.trained].max(initial=-np.inf)
        splits[pool & (times <= latest)] = TRAIN

    # A row that the earlier run had in two given splits was scored there too, with a warning.
    leaked = ~pool & history.trained & (history.held_in == TRAIN) & ~history.guessed
    splits[leaked] = DROPPED

    for split in (VALIDATION, TEST):
        is_wanted = split in to_make or (given == split).any()
        if is_wanted and not (splits == split).any():
            raise UserError(
                f"No row is left for the {SPLITS[split]} split, as the run of init_from trained on "
                f"them or on their groups. Add new rows, or set data.split.{SPLITS[split]}=0."
            )
    warnings = []
    newly_trained = (splits == TRAIN) & (history.held_in != TRAIN) & ~history.trained
    if count := int(newly_trained.sum()):
        cause = "later rows are held out now" if times is not None else "their split is not made"
        warnings.append(f"{count:,} rows that init_from held out are trained on, since {cause}.")
    return splits, warnings


def doubts(splits: np.ndarray, history: RowHistory, lineage: Lineage) -> list[str]:
    """Returns a warning with its causes, if a validation or test row may have been trained on."""
    causes = list(lineage.caveats)
    if (lineage.table.inputs == BY_ID).any():
        causes.append("An earlier run's rows were matched only by their ids or their numbers.")
    if history.missing:
        causes.append(
            f"{history.missing:,} rows that an earlier run trained on were not found in this data. "
            "They may be here in another form."
        )
    scored = (splits == VALIDATION) | (splits == TEST)
    uncertain = (history.held_in == TRAIN) | history.guessed
    if not causes or not (scored & uncertain).any():
        return []
    doubt = "It cannot be known whether init_from has trained on some validation or test rows."
    return [" ".join([doubt, *causes])]


def _at_random(
    given: np.ndarray,
    clusters: np.ndarray,
    labels: Labels,
    settings: SplitSettings,
    history: RowHistory,
    to_make: list[int],
) -> np.ndarray:
    """Keeps the earlier runs' splits where it can, and splits the new rows at random."""
    pool = given == TRAIN
    splits = given.copy()
    near_trained = _highest_in_cluster((history.trained | history.tie_trained) & pool, clusters) > 0
    held_in = _highest_in_cluster(np.maximum(history.held_in, history.tie_held_in) * pool, clusters)
    for split in (VALIDATION, TEST):
        held = pool & ~near_trained & (held_in == split)
        if split in to_make:
            splits[held] = split
        elif (given == split).any():  # The data now gives this split, which replaces the old one.
            splits[held & (history.held_in == split) & ~history.guessed] = DROPPED
    # A held-out row may have gained a duplicate or a group among the trained rows.
    now_tied = (
        pool & near_trained & (history.held_in != TRAIN) & ~history.trained & ~history.guessed
    )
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
        # If the splits were inherited, the new rows are one group, and can all be trained on.
        if not inherited:
            raise
    return splits


def _highest_in_cluster(values: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    highest = np.zeros(clusters.max() + 1, np.int8)
    np.maximum.at(highest, clusters, values)
    return highest[clusters]
