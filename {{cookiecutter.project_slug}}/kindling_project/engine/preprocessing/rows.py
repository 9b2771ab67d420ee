"""Reads whole batches from memory-mapped Arrow columns, as NumPy arrays.

Arrow's own `take` slows down as a table gains chunks. Here NumPy views each chunk once, without a
copy, and a batch touches only the chunks that hold its rows.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.table import Table

from ..sources.base import no_reason

#: What a Preprocessor found out about the data, as JSON.
Stats = dict[str, Any]
#: Arrays, tensors or lists by name, such as encoded columns or a batch.
Columns = dict[str, Any]


class Examples:
    """An encoded table with fast random access. A memory-mapped one pickles as its file names."""

    def __init__(self, table: Table | pa.Table) -> None:
        self.table = table
        self._chunks: dict[str, tuple[np.ndarray, list[Any]]] = {}
        self._remembered: Columns = {}

    def __reduce__(self) -> tuple[type, tuple[Table]]:
        return Examples, (self.table,)

    def __len__(self) -> int:
        return len(self.table)

    def __contains__(self, name: str) -> bool:
        return name in self.table.column_names

    def column(self, name: str) -> pa.ChunkedArray:
        return self.table.column(name)

    @property
    def usable(self) -> np.ndarray:
        """A mask of the rows in which encoding found no fault."""
        return no_reason(self.column("reason"))

    def chunks(self, name: str) -> tuple[np.ndarray, list[Any]]:
        """Returns the first row of each of a column's chunks, and a NumPy view of each."""
        if name not in self._chunks:
            chunks = [chunk for chunk in self.column(name).chunks if len(chunk)]
            starts = np.cumsum([0] + [len(chunk) for chunk in chunks[:-1]])
            self._chunks[name] = starts, [_view(chunk) for chunk in chunks]
        return self._chunks[name]

    def remember[T](self, name: str, compute: Callable[[], T]) -> T:
        """Computes something from the whole table only once in each process."""
        if name not in self._remembered:
            self._remembered[name] = compute()
        return self._remembered[name]


def _view(chunk: pa.Array) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """Returns a chunk as an array, or as its values and offsets if its lists vary in length."""
    if pa.types.is_fixed_size_list(chunk.type):
        return chunk.flatten().to_numpy().reshape(len(chunk), -1)
    if pa.types.is_list(chunk.type) or pa.types.is_large_list(chunk.type):
        return chunk.values.to_numpy(), chunk.offsets.to_numpy()
    return chunk.to_numpy(zero_copy_only=False)


class Rows:
    """Some encoded rows. `Preprocessor.collate` and `Preprocessor.fit` receive these.

    `seed` identifies the global batch, and `place` gives each row's position in it. A row therefore
    gets the same random numbers whichever process or worker fetches it.
    """

    def __init__(
        self,
        examples: Examples,
        index: np.ndarray,
        training: bool = False,
        seed: Sequence[int] = (0,),
        place: np.ndarray | None = None,
        predicting: bool = False,
        batch: np.ndarray | None = None,
    ) -> None:
        self.examples = examples
        self.index = index
        #: Whether the batch will be trained on, and so should be augmented.
        self.training = training
        #: Whether the rows come from `encode_for_prediction`, and so have no answers.
        self.predicting = predicting
        self.seed = seed
        self.place = np.arange(len(index)) if place is None else place
        #: The example numbers of the whole global batch, if these rows are a shard of one.
        self.batch = batch
        #: The example numbers of the whole training split, for a batch that draws partners from it.
        #: Streams and single rows do not have it.
        self.training_rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.index)

    def array(self, name: str) -> np.ndarray:
        """Returns a column of numbers as [rows], or one of fixed-size lists as [rows, size]."""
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
        """Returns a column of lists of numbers, as one read-only array for each row."""
        starts, chunks = self.examples.chunks(name)
        chunk_numbers = np.searchsorted(starts, self.index, side="right") - 1
        places = self.index - starts[chunk_numbers]
        views = []
        for chunk, row in zip(chunk_numbers.tolist(), places.tolist(), strict=True):
            values, offsets = chunks[chunk]
            views.append(values[offsets[row] : offsets[row + 1]])
        return views

    def values(self, name: str) -> list[Any]:
        """Returns a column of any type as Python objects. It is slower than the other two."""
        column = self.examples.column(name)
        return [column[row].as_py() for row in self.index.tolist()]

    def after_previous(self) -> "Rows":
        """Returns these rows, each after the one that comes before it in the global batch.

        The first row's is the last. A whole batch is in that order already, and is returned as is.
        """
        if self.batch is None or np.array_equal(self.place, np.arange(len(self.batch))):
            return self
        place = np.stack([(self.place - 1) % len(self.batch), self.place], 1).ravel()
        return Rows(self.examples, self.batch[place], self.training, self.seed, place)

    def random(self, count: int) -> np.ndarray:
        """Returns [rows, count] uniform numbers in [0, 1). A second call repeats the first."""
        return np.random.default_rng(self.seed).random((self.place.max() + 1, count))[self.place]

    @cached_property
    def seeds(self) -> list[int]:
        """One seed for each row, for code that draws from a generator of its own."""
        seeds = np.random.SeedSequence(self.seed).generate_state(int(self.place.max()) + 1)
        return seeds[self.place].tolist()


def list_column(items: Sequence[object], dtype: type = np.int32) -> pa.Array:
    """Makes a column for `Rows.lists` from lists or arrays of any lengths."""
    return pa.array(items, pa.large_list(pa.from_numpy_dtype(dtype)))
