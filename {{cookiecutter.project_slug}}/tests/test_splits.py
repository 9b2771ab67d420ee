"""Seeded property tests of the splits."""

import numpy as np
import pytest

from kindling_project.engine.errors import UserError
from kindling_project.engine.preparation.splits import Labels, make_splits
from kindling_project.engine.settings import SplitSettings


def split(classes, groups=None, times=None, given=None, **changes):
    labels = classes if isinstance(classes, Labels) else Labels(np.arange(len(classes)), classes)
    count = labels.rows.max() + 1
    options = {"validation": 0.1, "test": 0.1, "seed": 0, "folds": None, "fold": 0} | changes
    settings = SplitSettings(by="random", duplicates_together=True, **options)
    groups = np.arange(count) if groups is None else groups
    return make_splits(
        np.zeros(count, int) if given is None else given, groups, labels, settings, times
    )


@pytest.mark.parametrize("seed", range(30))
def test_groups_stay_whole_and_every_class_is_trained_on(seed):
    random = np.random.default_rng(seed)
    count = random.integers(60, 800)
    classes = np.minimum(random.geometric(0.35, count), 14) - 1
    groups = random.integers(0, count // random.integers(1, 5), count)
    made = split(classes, groups, seed=seed)
    assert set(made) == {0, 1, 2}
    assert all(len(set(made[groups == group])) == 1 for group in groups)
    assert set(classes[made == 0]) == set(classes)
    assert 0.03 < (made == 2).mean() < 0.18
    assert (made == split(classes, groups, seed=seed)).all()
    assert (made != split(classes, groups, seed=seed + 1)).any()


@pytest.mark.parametrize("seed", range(10))
def test_each_class_is_within_a_row_of_its_share(seed):
    classes = np.random.default_rng(seed).permutation(np.repeat(range(4), [500, 200, 30, 20]))
    made = split(classes, seed=seed)
    for held in (1, 2):
        assert np.abs(np.bincount(classes[made == held]) - [50, 20, 3, 2]).max() <= 1


def test_rare_labels_of_multi_label_rows_reach_every_split():
    marks = np.random.default_rng(0).random((2000, 6)) < [0.6, 0.4, 0.1, 0.03, 0.02, 0.01]
    marks[-1, 0] = True
    made = split(Labels(*marks.nonzero()))
    assert marks[made == 2].sum(0) / marks.sum(0) == pytest.approx([0.1] * 6, abs=0.04)


def test_grouped_folds_hold_each_group_out_once():
    random = np.random.default_rng(0)
    classes, groups = random.integers(0, 3, 300), random.integers(0, 40, 300)
    held = np.array([split(classes, groups, folds=5, fold=fold) == 2 for fold in range(5)])
    assert (held.sum(0) == 1).all()
    assert all(len(set(held.argmax(0)[groups == group])) == 1 for group in groups)


def test_a_given_test_split_is_kept_and_folds_rotate_validation():
    given = np.array([0] * 80 + [2] * 20)
    made = np.array([split(np.arange(100) % 2, given=given, folds=4, fold=n) for n in range(4)])
    assert (made[:, 80:] == 2).all()
    assert ((made[:, :80] == 1).sum(0) == 1).all()


def test_by_time_trains_on_the_past():
    times = np.random.default_rng(0).integers(0, 50, 200).astype(float)
    made = split(np.zeros(200, int), times=times)
    assert (
        times[made == 0].max()
        < times[made == 1].min()
        <= times[made == 1].max()
        < times[made == 2].min()
    )


def test_too_few_groups_are_refused():
    with pytest.raises(UserError, match="Cannot make a test split"):
        split(np.arange(40) % 2, np.arange(40) % 2)
