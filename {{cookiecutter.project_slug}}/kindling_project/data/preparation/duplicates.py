"""Finds the rows that must stay in one split: a group's, duplicates and near-duplicates."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

#: Perceptual hashes that differ in at most this many of their 64 bits are near-duplicates.
NEAR_BITS = 4
NEIGHBOURS = 64


def number(keys: np.ndarray) -> np.ndarray:
    """0, 1, 2 ... for the distinct keys, in the order that they first appear."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def connect(rows: int, pairs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """A number for each row, shared by the rows that a chain of pairs links."""
    left, right = (np.concatenate(side) for side in zip(*pairs, strict=True))
    links = coo_array((np.ones(len(left), bool), (left, right)), shape=(rows, rows))
    return number(connected_components(links, directed=False)[1])


def join(keys: list[np.ndarray]) -> np.ndarray:
    """A number for each row, shared by rows that agree in any of the keys, directly or not."""
    pairs = []
    for key in keys:
        order = np.argsort(key)
        same = np.flatnonzero(key[order][1:] == key[order][:-1])
        pairs.append((order[same], order[same + 1]))
    return connect(len(keys[0]), pairs)


def near_duplicates(looks: np.ndarray) -> tuple[np.ndarray, int]:
    """A number for each row, shared by near-duplicates; and how many rows merely look alike.

    Two hashes within NEAR_BITS agree on one of NEAR_BITS + 1 bands, so sorting by each band in turn
    brings them together. Each is compared with its next NEIGHBOURS, which keeps the time linear and
    misses no pair until about 200,000 images.

    A cluster that holds over 5% of the data is no set of copies: it is what a fixed camera gives.
    Kept together it would decide the split, so its rows count as different.
    """
    distinct, which = np.unique(looks, return_inverse=True)
    pairs = [(np.zeros(0, int), np.zeros(0, int))]
    for shift in map(np.uint64, np.linspace(0, 64, NEAR_BITS + 1, endpoint=False)):
        order = np.argsort((distinct << shift) | (distinct >> (np.uint64(64) - shift)))
        ordered = distinct[order]
        for gap in range(1, min(NEIGHBOURS + 1, len(order))):
            near = np.flatnonzero(np.bitwise_count(ordered[gap:] ^ ordered[:-gap]) <= NEAR_BITS)
            pairs.append((order[near], order[near + gap]))
    clusters = connect(len(distinct), pairs)[which]
    alike = np.bincount(clusters)[clusters] > max(10, 0.05 * len(looks))
    clusters[alike] = len(looks) + np.flatnonzero(alike)
    return number(clusters), int(alike.sum())
