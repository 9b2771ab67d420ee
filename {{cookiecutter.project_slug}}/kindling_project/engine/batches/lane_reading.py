"""Reads a stream's lanes, in whichever process needs their rows.

The row at each place of each step is a function of the seed alone: it is the row at some position
of some lane. A process opens only the lanes that its own places belong to.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import UserError
from ..sources.base import Part
from ..sources.cells import concatenate
from ..sources.lanes import Lanes, Stretch

#: A lane shuffles its rows within windows of `data.stream_head` rows, or of this many bytes.
WINDOW_BYTES = 1 << 23
#: A lane may find no usable row in a pass over tiny files, but not in this many.
MOST_EMPTY_PASSES = 100


class Bookmark(NamedTuple):
    """The start of one of a lane's stretches. Reading can begin there, without what came before."""

    #: How many rows the lane has had before it.
    position: int = 0
    cycle: int = 0
    stretch: int = 0


#: A bookmark for each pair of a source and a lane.
Bookmarks = dict[tuple[int, int], Bookmark]


class _Window(NamedTuple):
    position: int
    rows: pa.Table
    bookmark: Bookmark


class LaneReader:
    """`read` gives the rows of some pieces. `usable` drops those that are not for training."""

    def __init__(
        self,
        lanes: Lanes,
        read: Callable[[list[Part]], Iterator[pa.Table]],
        usable: Callable[[pa.Table], pa.Table],
        seed: int,
        batch_size: int,
        window_rows: int,
        bookmarks: Bookmarks,
    ) -> None:
        self.lanes = lanes
        self.read = read
        self.usable = usable
        self.seed = seed
        self.batch_size = batch_size
        self.window_rows = window_rows
        #: Where a resumed run's lanes were. A lane without one starts from its beginning.
        self.bookmarks = bookmarks
        self._open: dict[tuple[int, int], tuple[Iterator[_Window], list[_Window]]] = {}

    def rows_at(self, step: int, places: np.ndarray, turns: int = 1) -> tuple[pa.Table, Bookmarks]:
        """Returns the rows at some places of a step's batch, and bookmarks of the lanes used.

        With more `turns`, the rows of the next steps that use the same lanes follow.
        """
        turn, group = divmod(step, self.lanes.groups)
        width = self.lanes.count // self.lanes.groups
        firsts = np.arange(turn, turn + turns)[:, None] * self.batch_size
        positions, columns = np.divmod((firsts + places).ravel(), width)
        tables: list[pa.Table] = []
        order, bookmarks = [], {}
        for column in np.unique(columns).tolist():
            lane, own = group * width + column, np.flatnonzero(columns == column)
            # Another micro-batch of this step may yet ask for rows back to the step's first.
            first = turn * self.batch_size // width
            before = self.lanes.counts(np.append(first, positions[own]), lane)
            is_from = self.lanes.counts(positions[own] + 1, lane) > before[:, 1:]
            for source in np.flatnonzero(is_from.any(1)).tolist():
                wanted = before[source, 1:][is_from[source]]
                windows = self._windows(source, lane, before[source, 0], wanted[-1])
                bookmarks[source, lane] = windows[0].bookmark
                tables += _take(windows, wanted)
                order.append(own[is_from[source]])
        schema = tables[0].schema
        is_uniform = all(table.schema == schema for table in tables)
        rows = pa.concat_tables(tables) if is_uniform else concatenate(tables)
        return rows.take(np.argsort(np.concatenate(order))), bookmarks

    def _windows(self, source: int, lane: int, first: int, last: int) -> list[_Window]:
        """Returns a lane's windows that hold the positions from `first` to `last`."""
        key = source, lane
        if key not in self._open or first < self._open[key][1][0].position:
            bookmark = self.bookmarks.get(key, Bookmark())
            coming = self._read_lane(*key, bookmark if bookmark.position <= first else Bookmark())
            self._open[key] = coming, [next(coming)]
        coming, held = self._open[key]
        while True:
            while len(held) > 1 and held[1].position <= first:
                del held[0]
            if last < held[-1].position + len(held[-1].rows):
                return held
            held.append(next(coming))

    def _read_lane(self, source: int, lane: int, start: Bookmark) -> Iterator[_Window]:
        position, latest_with_rows = start.position, start.cycle
        for cycle in itertools.count(start.cycle):
            stretches = list(enumerate(self.lanes.stretches(source, lane, self.seed, cycle)))
            for number, stretch in stretches[start.stretch if cycle == start.cycle else 0 :]:
                bookmark = Bookmark(position, cycle, number)
                generator = np.random.default_rng([self.seed, source, lane, cycle, number])
                for rows in filter(len, map(self.usable, self._in_windows(stretch))):
                    yield _Window(position, rows.take(generator.permutation(len(rows))), bookmark)
                    position, latest_with_rows = position + len(rows), cycle
            if cycle > latest_with_rows + MOST_EMPTY_PASSES:
                raise UserError(
                    "The stream has no training rows left. Give it more, or lower data.stream_head."
                )

    def _in_windows(self, stretch: Stretch) -> Iterator[pa.Table]:
        waiting: list[pa.Table] = []
        first = 0
        for table in self.read([stretch.piece]):
            is_shared = stretch.start > 0 or stretch.end < 1
            waiting.append(table.filter(stretch.keeps(first, len(table))) if is_shared else table)
            first += len(table)
            size = sum(each.nbytes for each in waiting)
            if sum(map(len, waiting)) >= self.window_rows or size >= WINDOW_BYTES:
                yield concatenate(waiting)
                waiting = []
        if waiting:
            yield concatenate(waiting)


def _take(windows: list[_Window], positions: np.ndarray) -> Iterator[pa.Table]:
    for window in windows:
        own = positions - window.position
        own = own[(own >= 0) & (own < len(window.rows))]
        if len(own) and own[-1] - own[0] == len(own) - 1:
            yield window.rows.slice(own[0], len(own))
        elif len(own):
            yield window.rows.take(own)
