"""Joins the rows that must stay in one split, such as duplicates or the rows of a group."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def number(keys: np.ndarray) -> np.ndarray:
    """Numbers the distinct keys 0, 1, 2 ... in the order in which they first appear."""
    return pd.factorize(keys)[0]


def connect(rows: int, pairs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Returns a cluster number for each row. Rows that a chain of pairs links get the same one."""
    left, right = (np.concatenate(side) for side in zip(*pairs, strict=True))
    links = coo_array((np.ones(len(left), bool), (left, right)), shape=(rows, rows))
    return number(connected_components(links, directed=False)[1])


def join(keys: list[np.ndarray]) -> np.ndarray:
    """Returns a cluster number for each row. Rows that agree in any key are linked."""
    pairs = []
    for key in keys:
        order = np.argsort(key)
        same = np.flatnonzero(key[order][1:] == key[order][:-1])
        pairs.append((order[same], order[same + 1]))
    return connect(len(keys[0]), pairs)
