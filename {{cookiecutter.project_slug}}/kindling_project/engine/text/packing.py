"""Packs a random batch of sequences, so that the model computes almost no padding.

Sorting rows by length would save the same work, but it changes which rows share a batch, and that
costs accuracy. Packing leaves the batch as it is.
"""

import heapq
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..preprocessing.preprocessor import Stats


def pack(**columns: list[np.ndarray]) -> dict[str, Tensor]:
    """Lays sequences end to end in lines that are about as wide as the longest one.

    Each column holds one array for each sequence, and comes back as [lines, width]. With them come
      segments   [lines, width]  the sequence that a slot belongs to, or -1 for padding
      positions  [lines, width]  a slot's place in its sequence
      starts     [sequences]  where each begins in the flattened lines
      real       [sequences, longest]  the attention mask that the padded batch would have
    """
    sizes = [len(sequence) for sequence in next(iter(columns.values()))]
    full = sum(sizes) // max(sizes)
    order = np.argsort(sizes, kind="stable")[::-1].tolist()
    layouts = (
        _deal(sizes, order, n) for n in range(max(1, full - 2), min(full + 1, len(sizes)) + 1)
    )
    # Fewer lines are filled more evenly, but attention costs more in a wide one.
    slots, width, places = min(layouts, key=lambda layout: layout[0] * (1 + layout[1] / 2000))
    starts = np.array([line * width + load for load, line in places])
    real = np.arange(max(sizes)) < np.array(sizes)[:, None]
    segments, positions = real.nonzero()
    taken = starts[segments] + positions
    packed = np.zeros((len(columns) + 2, slots), np.int64)
    packed[0] = -1
    for number, values in enumerate((segments, positions, *map(np.concatenate, columns.values()))):
        packed[number, taken] = values
    names = ("segments", "positions", *columns)
    arrays = dict(zip(names, packed.reshape(len(names), -1, width), strict=True))
    return {k: torch.from_numpy(v) for k, v in (arrays | {"starts": starts, "real": real}).items()}


def _deal(sizes: list[int], order: list[int], lines: int) -> tuple[int, int, list[tuple[int, int]]]:
    """Each to the emptiest line. Gives the slots, the width, and each one's offset and line."""
    loads, places = [(0, line) for line in range(lines)], [(0, 0)] * len(sizes)
    for sequence in order:
        load, line = places[sequence] = loads[0]
        heapq.heapreplace(loads, (load + sizes[sequence], line))
    width = max(loads)[0]
    return lines * width, width, places


def packed_positions(batch: dict[str, Tensor], places: list[np.ndarray]) -> Tensor:
    """Where the given places within each sequence lie in a packed batch's flattened lines."""
    pairs = zip(batch["starts"].tolist(), places, strict=True)
    return torch.from_numpy(np.concatenate([start + own.astype(int) for start, own in pairs]))


def try_packing(model: Any, stats: Stats, first_only: bool = False) -> Any:
    """Lets a model test itself on a packed batch, at each sequence's first and last token."""
    longest = min(stats["max_length"], 32 if getattr(model, "causal", False) else 160)
    generator = np.random.default_rng(0)
    sizes = [longest, max(1, longest // 2), min(3, longest), 1]
    probe = pack(input_ids=[generator.integers(5, 20, size) for size in sizes])
    probe["label_positions"] = packed_positions(
        probe, [np.array([0] if first_only else [0, n - 1]) for n in sizes]
    )
    if hasattr(model, "find_offset"):
        model.fit_vocabulary(stats)
        model.find_offset(probe, stats["max_length"])
    return model
