"""Turns sequences of different lengths into a batch, by packing or by padding.

Packing lays several sequences end to end in each row, so that the model computes almost no padding.
Sorting the data by length would save the same work. But it would change which sequences share a
batch, and that costs accuracy.
"""

import heapq
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class _Layout(NamedTuple):
    rows: int
    width: int
    #: For each sequence, its offset within its packed row, and that row.
    places: list[tuple[int, int]]

    @property
    def cost(self) -> float:
        """Fewer rows are filled more evenly, but attention costs more in a wide row."""
        return self.rows * self.width * (1 + self.width / 2000)


def pack(**columns: list[np.ndarray]) -> dict[str, Tensor]:
    """Packs sequences into rows that are about as wide as the longest sequence.

    Each column has one array for each sequence, and is returned as [rows, width]. These are added:
      segments   [rows, width]         The sequence that each token belongs to, or -1 for padding.
      positions  [rows, width]         Each token's position in its sequence.
      starts     [sequences]           Where each sequence begins in the flattened rows.
      real       [sequences, longest]  The attention mask that the padded batch would have.
      line       [tokens]              The places of all tokens, sequence by sequence. It is padded
                                       to one of a few lengths.
      bounds     [sequences + 2]       Where each sequence and the padding begin in it, and its end.
    """
    sizes = [len(sequence) for sequence in next(iter(columns.values()))]
    full_rows = sum(sizes) // max(sizes)
    longest_first = np.argsort(sizes, kind="stable")[::-1].tolist()
    counts = range(max(1, full_rows - 2), min(full_rows + 1, len(sizes)) + 1)
    layouts = [_assign(sizes, longest_first, count) for count in counts]
    rows, width, places = min(layouts, key=lambda layout: layout.cost)

    starts = np.array([row * width + offset for offset, row in places])
    real = np.arange(max(sizes)) < np.array(sizes)[:, None]
    segments, positions = real.nonzero()
    taken = starts[segments] + positions
    packed = np.zeros((len(columns) + 2, rows * width), np.int64)
    packed[0] = -1
    for number, values in enumerate((segments, positions, *map(np.concatenate, columns.values()))):
        packed[number, taken] = values
    names = ("segments", "positions", *columns)
    arrays = dict(zip(names, packed.reshape(len(names), rows, width), strict=True))
    line = np.zeros(round_up(len(taken), bucket_step(len(taken))), np.int64)
    line[: len(taken)] = taken
    bounds = np.array([0, *itertools.accumulate(sizes), len(line)], np.int32)
    arrays |= {"starts": starts, "real": real, "line": line, "bounds": bounds}
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def bucket_step(count: int) -> int:
    """Returns the multiple to pad a count to. Beyond 1,024, that adds less than an eighth."""
    return max(128, 1 << max(0, count.bit_length() - 4))


def round_up(count: int, step: int) -> int:
    return count + -count % step


def _assign(sizes: list[int], longest_first: list[int], rows: int) -> _Layout:
    """Assigns each sequence, longest first, to the emptiest row."""
    loads = [(0, row) for row in range(rows)]
    places = [(0, 0)] * len(sizes)
    for sequence in longest_first:
        load, row = places[sequence] = loads[0]
        heapq.heapreplace(loads, (load + sizes[sequence], row))
    return _Layout(rows, max(loads)[0], places)


def packed_positions(batch: dict[str, Tensor], positions: list[np.ndarray]) -> Tensor:
    """Turns positions within each sequence into positions in a packed batch's flattened rows."""
    pairs = zip(batch["starts"].tolist(), positions, strict=True)
    return torch.from_numpy(np.concatenate([start + own.astype(int) for start, own in pairs]))


def pad(sequences: list[np.ndarray], value: int, left: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the sequences as [sequences, longest], and their attention mask."""
    sizes = np.array([len(sequence) for sequence in sequences])
    real = np.arange(sizes.max())[:: -1 if left else 1] < sizes[:, None]
    padded = np.full(real.shape, value)
    padded[real] = np.concatenate(sequences)
    return torch.from_numpy(padded), torch.from_numpy(real).long()
