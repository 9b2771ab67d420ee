"""Finds the perceptual hashes that differ in only a few bits, without comparing all pairs.

The 64 bits are divided into blocks. Two hashes that differ in NEAR_BITS bits agree in all but that
many blocks, so sorting by every such choice of blocks brings them together (Manku et al., 2007).
More blocks mean more sorts, but fewer unrelated hashes that agree by chance.
"""

import itertools

import cv2
import numpy as np

from ..preparation.duplicates import connect, number

#: Hashes that differ in at most this many of their 64 bits are near-duplicates.
NEAR_BITS = 4
#: The comparisons allowed for each hash in each sort, which keeps the time linear.
COMPARISONS = 64
LEAST_COMPARISONS = 20_000_000
MOST_BLOCKS = 8


def near_clusters(hashes: np.ndarray) -> tuple[np.ndarray, bool]:
    """Returns a cluster number for each distinct hash, and whether the search was complete."""
    budget = max(COMPARISONS * len(hashes), LEAST_COMPARISONS)
    for blocks in range(NEAR_BITS + 1, MOST_BLOCKS + 1):
        masks = _masks(hashes, blocks)
        if _pairs_that_agree(hashes, masks[0]) <= budget / 4:
            break
    clusters, complete = np.arange(len(hashes)), True
    for mask in masks:
        clusters, finished = _join_near(hashes, mask, clusters, budget)
        complete &= finished
    return clusters, complete


def _masks(hashes: np.ndarray, count: int) -> list[np.uint64]:
    """Returns a mask for every choice of blocks. The bits that vary most are spread evenly."""
    sample = hashes[:: 1 + len(hashes) // 10_000]
    ones = [((sample >> np.uint64(bit)) & np.uint64(1)).mean() for bit in range(64)]
    bits = np.argsort(np.abs(np.array(ones) - 0.5), kind="stable").tolist()
    blocks = [sum(1 << bit for bit in bits[first::count]) for first in range(count)]
    return [np.uint64(sum(chosen)) for chosen in itertools.combinations(blocks, count - NEAR_BITS)]


def _pairs_that_agree(hashes: np.ndarray, mask: np.uint64) -> float:
    sizes = np.unique(hashes & mask, return_counts=True)[1]
    return float((sizes * (sizes - 1.0)).sum() / 2)


def _join_near(
    hashes: np.ndarray, mask: np.uint64, clusters: np.ndarray, budget: int
) -> tuple[np.ndarray, bool]:
    """Compares the hashes that agree under `mask`. Says whether the budget covered them all."""
    order = np.argsort(hashes & mask, kind="stable")
    ordered = hashes[order]
    keys = ordered & mask
    pairs = [(np.zeros(0, int), np.zeros(0, int))]
    # These positions are compared with the one `gap` further on, for as long as their keys agree.
    candidates = np.arange(len(order))
    for gap in itertools.count(1):
        candidates = candidates[: np.searchsorted(candidates, len(order) - gap)]
        candidates = candidates[keys[candidates] == keys[candidates + gap]]
        budget -= len(candidates)
        if not len(candidates) or budget < 0:
            break
        distances = np.bitwise_count(ordered[candidates] ^ ordered[candidates + gap])
        near = candidates[distances <= NEAR_BITS]
        left, right = clusters[order[near]], clusters[order[near + gap]]
        pairs.append((left[left != right], right[left != right]))
    return connect(len(hashes), pairs)[clusters], not len(candidates)


def near_duplicates(hashes: np.ndarray) -> tuple[np.ndarray, int, bool]:
    """Returns a number for each row that its near-duplicates share, how many rows merely look
    alike, and whether the search was complete.

    A cluster that holds over 5% of the data is not a set of copies, but what a fixed camera gives.
    Keeping it together would decide the split, so its rows count as different.
    """
    distinct, which = np.unique(hashes, return_inverse=True)
    clusters, complete = near_clusters(distinct)
    clusters = clusters[which]
    alike = np.bincount(clusters)[clusters] > max(10, 0.05 * len(hashes))
    clusters[alike] = len(hashes) + np.flatnonzero(alike)
    return number(clusters), int(alike.sum()), complete


def perceptual_hash(image: np.ndarray) -> int:
    """Returns 64 bits that survive resizing and compression, from the lowest frequencies."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    small = cv2.resize(grey, (32, 32), interpolation=cv2.INTER_AREA)
    frequencies = cv2.dct(small.astype(np.float32))[:8, :8]
    return int.from_bytes(np.packbits(frequencies > np.median(frequencies)).tobytes())
