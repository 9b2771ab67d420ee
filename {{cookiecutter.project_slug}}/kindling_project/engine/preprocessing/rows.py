"""Whole batches out of memory-mapped Arrow columns, as NumPy arrays.

Arrow's own `take` slows down as a table gains chunks. Here each chunk is viewed by NumPy once,
without a copy, and a batch touches only the chunks that hold its rows.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.table import Table

from ..sources.base import no_reason


class Examples:
    """An encoded table, ready for random access. A mapped one pickles as its files' names."""

    def __init__(self, table: Table | pa.Table) -> None:
        self.table = table
        self._chunks: dict[str, tuple[np.ndarray, list[Any]]] = {}
        #: What a preprocessor has worked out from the whole table, once in each process.
        self.derived: Any = None

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return Examples, (self.table,)

    def __len__(self) -> int:
        return len(self.table)

    def __contains__(self, name: str) -> bool:
        return name in self.table.column_names

    def column(self, name: str) -> pa.ChunkedArray:
        return self.table.column(name)

    @property
    def usable(self) -> np.ndarray:
        """A mask of the rows that encoding found no fault with."""
        return no_reason(self.column("reason"))

    def chunks(self, name: str) -> tuple[np.ndarray, list[Any]]:
        """Each chunk's first row, and its NumPy view."""
        if name not in self._chunks:
            chunks = [chunk for chunk in self.column(name).chunks if len(chunk)]
            starts = np.cumsum([0] + [len(chunk) for chunk in chunks[:-1]])
            self._chunks[name] = starts, [_view(chunk) for chunk in chunks]
        return self._chunks[name]


def _view(chunk: pa.Array) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    if pa.types.is_fixed_size_list(chunk.type):
        return chunk.flatten().to_numpy().reshape(len(chunk), -1)
    if pa.types.is_list(chunk.type) or pa.types.is_large_list(chunk.type):
        return chunk.values.to_numpy(), chunk.offsets.to_numpy()
    return chunk.to_numpy(zero_copy_only=False)


class Rows:
    """Some rows of the examples: what `Preprocessor.collate` and `.fit` receive.

    `seed` and `place` say which global batch these rows belong to and where they stand in it, so a
    row's random numbers are the same whichever process or worker fetches it.
    """

    def __init__(
        self,
        examples: Examples,
        index: np.ndarray,
        training: bool = False,
        seed: Sequence[int] = (0,),
        place: np.ndarray | None = None,
    ) -> None:
        self.examples, self.index, self.training, self.seed = examples, index, training, seed
        self.place = np.arange(len(index)) if place is None else place

    def __len__(self) -> int:
        return len(self.index)

    def array(self, name: str) -> np.ndarray:
        """A column of numbers as [rows], or of fixed-size lists as [rows, size]."""
        starts, chunks = self.examples.chunks(name)
        if len(chunks) == 1:
            return chunks[0].take(self.index, axis=0)
        order = np.argsort(self.index)
        ascending = self.index[order]
        cuts = np.append(np.searchsorted(ascending, starts), len(order))
        result = np.empty((len(order), *chunks[0].shape[1:]), chunks[0].dtype)
        for chunk in np.flatnonzero(np.diff(cuts)).tolist():
            part = slice(cuts[chunk], cuts[chunk + 1])
            result[order[part]] = chunks[chunk].take(ascending[part] - starts[chunk], axis=0)
        return result

    def lists(self, name: str) -> list[np.ndarray]:
        """A column of lists of numbers, as one read-only view for each row."""
        starts, chunks = self.examples.chunks(name)
        holders = np.searchsorted(starts, self.index, side="right") - 1
        places = self.index - starts[holders]
        views = []
        for holder, row in zip(holders.tolist(), places.tolist(), strict=True):
            values, offsets = chunks[holder]
            views.append(values[offsets[row] : offsets[row + 1]])
        return views

    def random(self, count: int) -> np.ndarray:
        """[rows, count] numbers, uniform in [0, 1). Call it once for a batch: it repeats itself."""
        return np.random.default_rng(self.seed).random((self.place.max() + 1, count))[self.place]

    @cached_property
    def seeds(self) -> list[int]:
        """One seed for each row, for code that draws from a generator of its own."""
        seeds = np.random.SeedSequence(self.seed).generate_state(self.place.max() + 1)
        return seeds[self.place].tolist()


def list_column(items: Sequence[Any], dtype: type = np.int32) -> pa.Array:
    """Lists, or arrays of `dtype`, of any lengths, as a column that `Rows.lists` can read."""
    return pa.array(items, pa.large_list(pa.from_numpy_dtype(dtype)))
