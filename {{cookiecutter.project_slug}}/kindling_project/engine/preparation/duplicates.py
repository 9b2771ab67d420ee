"""Joins the rows that must stay in one split, such as duplicates and a group's."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def number(keys: np.ndarray) -> np.ndarray:
    """0, 1, 2 ... for the distinct keys, in the order that they first appear."""
    return pd.factorize(keys)[0]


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
