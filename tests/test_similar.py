"""The search for near-duplicates finds every pair, or says that it could not."""

import numpy as np
import pytest

from kindling_project.engine.preparation.duplicates import connect, number
from kindling_project.engine.vision import similar


def flipped(generator, hashes, probabilities):
    bits = generator.random((len(hashes), 64)) < probabilities
    return hashes ^ np.packbits(bits, axis=1).view(np.uint64)[:, 0]


@pytest.mark.parametrize("seed", range(4))
def test_the_clusters_are_those_of_comparing_all_pairs(seed):
    generator = np.random.default_rng(seed)
    hashes = np.unique(flipped(generator, np.zeros(1500, np.uint64), generator.random(64) ** 6))
    near = np.bitwise_count(hashes[:, None] ^ hashes) <= similar.NEAR_BITS
    clusters, complete = similar.near_clusters(hashes)
    assert complete
    assert number(clusters).tolist() == connect(len(hashes), [near.nonzero()]).tolist()


@pytest.mark.parametrize("probabilities", [0.15, np.repeat([0.0, 0.5], [20, 44])])
def test_no_planted_pair_is_missed_among_many_similar_hashes(probabilities):
    generator = np.random.default_rng(0)
    hashes = flipped(generator, np.zeros(100_000, np.uint64), probabilities)
    bits = generator.permuted(np.tile(np.arange(64, dtype=np.uint64), (1000, 1)), axis=1)[:, :4]
    copies = hashes[:1000] ^ (np.uint64(1) << bits).sum(1)
    distinct, which = np.unique(np.append(hashes, copies), return_inverse=True)
    clusters, complete = similar.near_clusters(distinct)
    assert complete
    assert (clusters[which[:1000]] == clusters[which[-1000:]]).all()


def test_a_search_that_runs_out_of_comparisons_says_so(monkeypatch):
    monkeypatch.setattr(similar, "COMPARISONS", 1)
    monkeypatch.setattr(similar, "LEAST_COMPARISONS", 0)
    assert not similar.near_clusters(np.arange(4096, dtype=np.uint64))[1]
