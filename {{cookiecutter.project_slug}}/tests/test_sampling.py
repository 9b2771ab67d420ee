"""Seeded property tests of the batch plan."""

import itertools

import numpy as np
import pytest

from kindling_project.engine.batches.evaluation import EvaluationPlan, in_order
from kindling_project.engine.batches.plan import BatchPlan


def steps(rows, batch_size, world, micro_batches=1, epoch=0, **options):
    """For each optimizer step, the shards of all ranks and micro_batches."""
    plans = [
        BatchPlan(
            rows, batch_size, rank=r, world_size=world, micro_batches=micro_batches, **options
        )
        for r in range(world)
    ]
    for plan in plans:
        plan.set_epoch(epoch)
    shards = [list(plan) for plan in plans]
    assert len({len(own) for own in shards}) == 1
    return [
        [s for own in shards for s in own[n : n + micro_batches]]
        for n in range(0, len(shards[0]), micro_batches)
    ]


def rows_of(step):
    placed = {
        p: row for s in step if not s.is_filler for p, row in zip(s.place, s.index, strict=True)
    }
    return [placed[place] for place in range(len(placed))]


@pytest.mark.parametrize("seed", range(40))
def test_any_layout_sees_the_same_batches_and_the_same_mean(seed):
    random = np.random.default_rng(seed)
    count, size, world, micro_batches = (int(random.integers(1, top)) for top in (60, 20, 5, 4))
    rows, loss_terms = random.permutation(100)[:count], random.integers(1, 9, 100)
    strata = random.integers(0, 3, count) if seed % 2 else None
    options = {
        "seed": seed,
        "epoch": seed % 3,
        "loss_terms": loss_terms,
        "strata": strata,
    }
    alone, shared = (
        steps(rows, size, 1, **options),
        steps(rows, size, world, micro_batches, **options),
    )
    assert list(map(rows_of, shared)) == list(map(rows_of, alone))
    if strata is None:
        assert sorted(itertools.chain(*map(rows_of, shared))) == sorted(rows)
    for step in shared:
        means = [
            shard.weight * np.average(shard.index, weights=loss_terms[shard.index])
            for shard in step
        ]
        assert np.mean(means) == pytest.approx(
            np.average(rows_of(step), weights=loss_terms[rows_of(step)])
        )


@pytest.mark.parametrize(("count", "world"), [(7, 3), (1, 2), (30, 4)])
def test_evaluation_deals_the_same_whole_batches_to_any_number_of_ranks(count, world):
    batches = in_order(count, 4)
    shards = [list(EvaluationPlan(batches, None, rank, world)) for rank in range(world)]
    assert len({len(own) for own in shards}) == 1
    dealt = [s.index.tolist() for s in itertools.chain(*shards) if not s.is_filler]
    assert sorted(dealt) == [batch.tolist() for batch in batches]
    assert sorted(itertools.chain(*dealt)) == list(range(count))


def test_a_resumed_epoch_yields_the_rest_even_before_set_epoch():
    whole = steps(np.arange(30), 4, 2, epoch=5)
    rest = steps(np.arange(30), 4, 3, epoch=0, start=(5, 3))
    assert list(map(rows_of, rest)) == list(map(rows_of, whole[3:]))


def test_epochs_and_seeds_do_not_coincide():
    orders = {
        tuple(BatchPlan(np.arange(20), 4, seed=s).order(e)) for s in range(4) for e in range(4)
    }
    assert len(orders) == 16


def test_balanced_draws_classes_equally_and_can_visit_every_row():
    strata = np.array([0] * 90 + [1] * 10)
    drawn = BatchPlan(np.arange(100), 8, strata=strata).order(0)
    assert np.bincount(strata[drawn]).tolist() == [50, 50]
    drawn = BatchPlan(np.arange(100), 8, strata=strata, visit_all=True).order(0)
    assert np.bincount(strata[drawn]).tolist() == [90, 90]
    assert set(drawn) == set(range(100))
