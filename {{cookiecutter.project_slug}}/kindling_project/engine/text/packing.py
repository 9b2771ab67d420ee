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
    arrays: dict[str, np.ndarray] = dict(
        zip(names, packed.reshape(len(names), rows, width), strict=True)
    )
    line = np.zeros(round_up(len(taken), bucket_step(len(taken))), np.int64)
    line[: len(taken)] = taken
    bounds = np.array([0, *itertools.accumulate(sizes), len(line)], np.int32)
    arrays |= {"starts": starts, "real": real, "line": line, "bounds": bounds}
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def pack_pairs(
    sources: list[np.ndarray], targets: list[np.ndarray], pad_token_id: int
) -> dict[str, Tensor]:
    """Pads an encoder-decoder's inputs, and says how to pack them. Each pair gets the same row.

    input_ids, attention_mask  [pairs, longest source]
    labels                     [pairs, longest target], with -100 at the padding
    label_positions            The places of the real labels in the flattened `labels`.
    source_places              [rows, width]  Places in the flattened `input_ids`, or -1.
    target_places              [rows, width]  The same for `labels`.
    packed_label_positions     The places of the real labels in the flattened `target_places`.
    """
    batch = dict(zip(("input_ids", "attention_mask"), pad(sources, pad_token_id), strict=True))
    batch["labels"], real_labels = pad(targets, -100)
    batch["label_positions"] = real_labels.flatten().nonzero()[:, 0]
    both = np.array([list(map(len, sources)), list(map(len, targets))])
    sizes = both.sum(0).tolist()
    longest_first = np.argsort(sizes, kind="stable")[::-1].tolist()

    def cost(rows: np.ndarray) -> float:
        widths = [int(np.bincount(rows, own).max()) for own in both]
        return sum(_Layout(int(rows.max()) + 1, width, []).cost for width in widths)

    counts = {max(1, sum(sizes) * 2 // (max(sizes) * halves)) for halves in (2, 3, 4, 6)}
    layouts = [_assign(sizes, longest_first, count) for count in sorted(counts)]
    choices = [np.array([row for _, row in layout.places]) for layout in layouts]
    rows = min([*choices, np.arange(len(sizes))], key=cost)
    batch["source_places"], _ = _places_in_rows(both[0], rows)
    batch["target_places"], batch["packed_label_positions"] = _places_in_rows(both[1], rows)
    return batch


def _places_in_rows(sizes: np.ndarray, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    """Returns each packed token's place in the padded batch, and each real token's packed place."""
    width = int(np.bincount(rows, sizes).max())
    ends = (np.arange(rows.max() + 1) * width).tolist()
    starts = []
    for size, row in zip(sizes.tolist(), rows.tolist(), strict=True):
        starts.append(ends[row])
        ends[row] += size
    sequences, positions = (np.arange(sizes.max()) < sizes[:, None]).nonzero()
    taken = np.array(starts)[sequences] + positions
    places = np.full(len(ends) * width, -1)
    places[taken] = sequences * sizes.max() + positions
    return torch.from_numpy(places.reshape(-1, width)), torch.from_numpy(taken)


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
