"""Cuts a stream's files into a fixed number of lanes, which any process can read by itself.

For each pass over a source, its pieces are shuffled and laid end to end, and every lane takes an
equal stretch of them. So each row is in exactly one lane in each pass. A piece that lies across
the end of a stretch is read by both lanes, and they share its rows.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import UserError
from ..settings import DataSettings
from .base import Observed, Part, Request
from .cells import concatenate
from .standard import read_rows

#: A source is cut into about this many pieces, within the following sizes. A resumed lane reads
#: its piece again, so pieces are small.
PIECES = 256
PIECE_BYTES = (1 << 15, 1 << 20)
#: With more files than this, or more bytes, pieces would take too long to list.
MOST_FILES_TO_CUT = 2000
MOST_PIECES = 100_000
#: Multiples of this number spread evenly over the range from 0 to 1.
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Stretch(NamedTuple):
    """A lane's share of one piece, as fractions of its rows."""

    piece: Part
    start: float
    end: float

    def keeps(self, first: int, count: int) -> np.ndarray:
        """Returns a mask for `count` of the piece's rows, from the row `first` on."""
        places = np.arange(first, first + count) * GOLDEN_RATIO % 1
        return (self.start <= places) & (places < self.end)


@dataclass(frozen=True)
class Lanes:
    count: int
    #: The pieces of each source, and each source's share of the rows.
    sources: list[list[Part]]
    shares: list[float]

    @property
    def groups(self) -> int:
        """Successive steps take their rows from these groups of lanes in turn.

        A DataLoader gives successive steps to its workers in turn, so each keeps to its own lanes.
        """
        return 4 if self.count % 16 == 0 else 2 if self.count % 8 == 0 else 1

    def stretches(self, source: int, lane: int, seed: int, cycle: int) -> list[Stretch]:
        """Returns what a lane reads in the pass numbered `cycle`."""
        pieces = self.sources[source]
        order = np.random.default_rng([seed, source, cycle]).permutation(len(pieces))
        # The edges are whole numbers, so that neighbouring lanes agree on them exactly.
        sizes = np.array([max(1, piece.size) for piece in pieces])[order] * self.count
        ends = np.cumsum(sizes)
        low, high = (ends[-1] // self.count * edge for edge in (lane, lane + 1))
        starts = ends - sizes
        return [
            Stretch(pieces[order[n]], (low - starts[n]) / sizes[n], (high - starts[n]) / sizes[n])
            for n in np.flatnonzero((ends > low) & (starts < high))
        ]

    def counts(self, rows: np.ndarray, lane: int) -> np.ndarray:
        """Returns how many of a lane's first `rows` rows are from each source: [sources, rows]."""
        result, shares = [], np.array(self.shares)
        for number, share in enumerate(shares[:-1]):
            fraction = share / shares[number:].sum()
            result.append((rows * fraction + lane * GOLDEN_RATIO % 1).astype(int))
            rows = rows - result[-1]
        return np.array([*result, rows])

    def sample(
        self, request: Request, settings: DataSettings, seen: Observed
    ) -> Iterator[pa.Table]:
        """Yields the head, which is `stream_head` rows from all over the sources."""
        generator = np.random.default_rng(0)
        for pieces, share in zip(self.sources, self.shares, strict=True):
            wanted = max(1, round(settings.stream_head * share))
            # A piece that is not on this machine has to be downloaded whole.
            most = max(self.count, 16) if "://" in pieces[0].name else PIECES
            chosen = generator.permutation(len(pieces))[: min(most, wanted)]
            sizes = np.array([max(1, pieces[number].size) for number in chosen])
            quotas = np.diff(np.round(np.cumsum([0, *sizes]) / sizes.sum() * wanted)).astype(int)
            for number, quota in zip(chosen, quotas, strict=True):
                tables = read_rows([pieces[number]], request, settings, True, seen)
                # Looking further into a piece finds the classes of a source that is sorted.
                looked_at = list(_first_rows(tables, quota * (10 if request.file_roles else 100)))
                if looked_at:
                    rows = concatenate(looked_at)
                    yield rows.take(np.sort(generator.permutation(len(rows))[:quota]))


def _first_rows(tables: Iterator[pa.Table], count: int) -> Iterator[pa.Table]:
    while count > 0 and (table := next(tables, None)) is not None:
        yield table.slice(0, count)
        count -= len(table)


def plan_lanes(
    parts: list[Part], request: Request, settings: DataSettings, count: int | str
) -> Lanes | None:
    """Returns the lanes of the training parts, or None if one process must read them in order."""
    parts = [part for part in parts if part.split == "train"]
    is_weighted = any(part.weight for part in parts)
    if not settings.replayable or any(part.endless for part in parts):
        if is_weighted or count not in ("auto", 1):
            raise UserError("A live feed has one reader. Leave out data.stream_lanes and weights.")
        return None
    if not parts or (count == 1 and not is_weighted):
        return None
    by_source = itertools.groupby(parts, lambda part: part.source if is_weighted else 0)
    sources = [list(own) for _, own in by_source]
    weights = [own[0].weight or 1.0 for own in sources]
    sources = [_pieces(own, request) for own in sources]
    if isinstance(count, str):
        # A step takes rows from a quarter of the lanes. Large batches are for many devices.
        most = min(4 * max(8, settings.batch_size // 16), *map(len, sources))
        count = 1 << (most.bit_length() - 1)
    if count == 1 and not is_weighted:
        return None
    return Lanes(count, sources, [weight / sum(weights) for weight in weights])


def _pieces(parts: list[Part], request: Request) -> list[Part]:
    total = sum(part.size for part in parts)
    size = max(int(np.clip(total // PIECES, *PIECE_BYTES)), total // MOST_PIECES)
    may_cut = not request.joins_rows and len(parts) <= MOST_FILES_TO_CUT
    pieces = []
    for part in parts:
        whole = replace(part, place=part.name.rpartition("/")[2])
        pieces += part.cut(whole, size) if part.cut and may_cut else [whole]
    return pieces
