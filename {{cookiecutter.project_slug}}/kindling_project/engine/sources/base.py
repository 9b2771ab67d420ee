"""Defines the Request that a task makes of its sources, and the Parts that supply the rows."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, listing, nearest, setting
from ..settings import ReadingSettings
from .cells import Cells
from .names import column_key
from .spelling import Dialect

#: A reader may add a column of this name, with each row's default id.
ROW = "\0row"
#: A reader may add a column of this name, with the reason why a row cannot be used.
REASON = "\0reason"
FEATURE = "feature:"
#: The name of a column that is only repeated in the predictions starts with this.
KEPT = "kept:"
#: A reason that starts with this means that the user excluded the row, not that it is faulty.
LEFT_OUT = "left out"
#: The columns that every row has in addition to its data.
BOOKKEEPING = ("row", "file", "split", "reason")
MAX_CELL_CHARACTERS = 10_000_000
#: A batch of rows ends when it takes about this much memory.
BATCH_BYTES = 1 << 26
#: The memory that a cell is assumed to take in addition to its length.
CELL_BYTES = 56


_SPLIT_WORDS = {
    "train": "train training trainset",
    "validation": "validation val valid dev devset valset",
    "test": "test testing testset",
}
SPLIT_NAMES = {word: split for split, words in _SPLIT_WORDS.items() for word in words.split()}


def split_named(path: str) -> str | None:
    """Returns the split named by the first component of a relative path that names exactly one."""
    for step in path.lower().split("/"):
        named = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", step) if word in SPLIT_NAMES}
        if len(named) == 1:
            return named.pop()
    return None


@dataclass
class Request:
    """What a task asks of the sources. `required` and `optional` map roles to column names."""

    required: dict[str, str]
    optional: dict[str, str]
    #: The roles whose cells are files, each with its suffixes.
    file_roles: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: A file role whose files many rows share. All rows of one file are encoded together.
    shared_role: str | None = None
    #: Roles that describe a row, and are not inputs of the model.
    metadata_roles: tuple[str, ...] = ()
    #: Whether all other columns are wanted too. They arrive as "feature:<name>".
    features: bool = False
    #: The columns that must not become features.
    ignore: list[str] = field(default_factory=list)
    #: Whether a file must have the columns. It is False if the user's map function makes them.
    in_file: bool = True
    #: The roles that hold numbers or dates. Features may hold them too, and are not listed here.
    typed: tuple[str, ...] = ("time",)
    #: The roles whose columns keep any type that the source has, such as lists of numbers.
    native_roles: tuple[str, ...] = ()
    #: Whether a batch also reads rows outside it, so that the data cannot be streamed.
    needs_all_rows: bool = False
    #: Whether `reshape` joins a file's rows, so that the file must be read from its start.
    joins_rows: bool = False
    #: Whether the rows are for one of a stream's lanes. Many are open, so their batches are small.
    for_lane: bool = False
    #: Whether the rows are for a model that is trained already.
    for_trained_model: bool = False
    #: Whether the rows are to be predicted, and so need no answers.
    predicting: bool = False
    #: The columns to repeat in the predictions, or "all".
    kept: list[str] | str = field(default_factory=list)
    #: A column of 0 and 1 for each label, if the labels come in that form.
    label_columns: list[str] = field(default_factory=list)
    #: The columns that spell the time together, if it is not in one.
    time_columns: list[str] = field(default_factory=list)
    #: The roles that a language model reads. They are not trimmed, and JSON's numbers stay numbers.
    verbatim_roles: tuple[str, ...] = ()
    #: Turns the other forms that a task's data comes in into the task's own columns.
    reshape: "Reshape | None" = field(default=None, repr=False)
    #: May turn a row into several, once it is in the standard form. Its repr keys the cache.
    expand: Callable[[pa.Table], pa.Table] | None = None
    layouts: tuple["Layout", ...] = field(default=(), repr=False)
    readers: Mapping[str, "Reader"] = field(default_factory=dict, repr=False)
    #: How earlier files wrote numbers and dates. It decides for a file too small to show that.
    dialect: Dialect = field(default_factory=Dialect)

    @property
    def columns(self) -> dict[str, str]:
        return self.optional | self.required

    @property
    def native_columns(self) -> set[str]:
        """Returns the column keys of the `native_roles`."""
        columns = self.columns
        return {column_key(columns[role]) for role in self.native_roles if role in columns}

    @property
    def batch_rows(self) -> int:
        if self.for_lane:
            return 32 if self.file_roles else 2048
        return 256 if self.file_roles else 16384

    def rows_per_batch(self, cells: int, size: float = 0) -> int:
        """Returns how many rows fit in a batch if each has this many cells and `size` bytes."""
        row_bytes = 1 + cells * CELL_BYTES + size
        return max(1, min(self.batch_rows, int(BATCH_BYTES / row_bytes)))

    def is_typed(self, role: str) -> bool:
        """Says whether the role's column may hold numbers or dates."""
        return role.startswith(FEATURE) or role in self.typed

    def is_header(self, names: Iterable[object]) -> bool:
        """Says whether the names include every required column, or the record that holds it."""
        keys = set(map(column_key, names))
        wanted = (key for key in map(column_key, self.required.values()) if key not in keys)
        return all(any(key.startswith(f"{outer}.") for outer in keys) for key in wanted)

    def is_file_column(self, name: str) -> bool:
        return any(column_key(name) == column_key(self.columns[role]) for role in self.file_roles)

    def missing_column(self, place: str, names: Iterable[object]) -> UserError:
        """Returns the error for the first required column that is not among the names."""
        names = [str(name) for name in names if name not in (ROW, REASON)]
        keys = list(map(column_key, names))
        role, name = next(item for item in self.required.items() if column_key(item[1]) not in keys)
        if role.startswith(FEATURE):
            remedy = "The model needs it: add it, or train with it in data.columns.ignore."
        else:
            match = nearest(column_key(name), keys)
            suggested = names[keys.index(match)] if match else "NAME"
            remedy = f"Set {setting(f'data.columns.{role}', suggested)}."
        return UserError(
            f"{place} has no column {name!r}. Its columns are {listing(names, 20)}. {remedy} "
            "If it has no header, name its columns with data.column_names=[a,b]."
        )


@dataclass
class Part:
    """One supplier of batches of rows: a file, a folder's listing or a dataset."""

    name: str
    read: Callable[[], Iterator[pa.Table]]
    #: A fingerprint for the cache. It changes whenever the rows would change.
    state: object
    split: str = "train"
    #: The folder that file names in the rows are relative to.
    folder: Path = Path()
    #: The name of a user's map function that applies to this part only.
    map: str | None = None
    #: Whether the rows come from a generator, which may never end.
    endless: bool = False
    #: The suffixes to try on the file names in its rows, if those have none.
    suffixes: tuple[str, ...] = ()
    #: Its size in bytes, or a guess at that. A stream's lanes are balanced by it.
    size: int = 1 << 20
    #: Its share among the sources of a stream, and its source's place in `data.path`.
    weight: float | None = None
    source: int = 0
    #: Cuts it into pieces of about so many bytes, each of which can be read by itself.
    cut: "Callable[[Part, int], list[Part]] | None" = None
    #: For such a piece, says where it begins. Its rows are numbered from there.
    place: str = ""


@dataclass
class Observed:
    """What reading has noticed, beside the rows."""

    #: The names of the source's columns that nothing reads.
    unused: list[str] = field(default_factory=list)
    #: Questions that a new run must have answered, such as which split a word stands for.
    doubts: list[str] = field(default_factory=list)
    #: How the source spells the column of each role and feature.
    names: dict[str, str] = field(default_factory=dict)


#: Reads one file as batches with the columns of `request.columns`. The file may be compressed.
#: decoding.open_text decompresses it.
Reader = Callable[[Path, Request, ReadingSettings], Iterator[pa.Table]]
#: Gets a part's batches as its reader made them, and yields them with the columns of the request.
Reshape = Callable[[Iterator[pa.Table], Request, ReadingSettings], Iterator[pa.Table]]
#: Recognizes one way to arrange files, such as class folders. It gets a files.Finder, a folder and
#: the folder's files. It returns their Parts, or None if they are not arranged in that way.
Layout = Callable[[Any, Path, list[str]], list[Part] | None]


def in_batches[Row](
    rows: Iterable[Row], max_rows: int, size: Callable[[Row], int]
) -> Iterator[list[Row]]:
    """Yields lists of up to `max_rows` rows. A list ends early once it reaches BATCH_BYTES."""
    batch: list[Row] = []
    batch_bytes = 0
    for row in rows:
        batch.append(row)
        batch_bytes += size(row)
        if len(batch) == max_rows or batch_bytes >= BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch


def add_reason(reasons: Cells, where: Cells | np.ndarray, reason: str) -> Cells:
    """Gives the reason to the rows in the mask `where`. A row that has a reason keeps it."""
    return pc.coalesce(reasons, pc.if_else(where, reason, pa.scalar(None, pa.string())))


def no_reason(reasons: Cells) -> np.ndarray:
    """Returns a mask of the rows that can be used."""
    return reasons.is_null().to_numpy(zero_copy_only=False)


def is_left_out(reasons: Cells) -> np.ndarray:
    """Returns a mask of the rows that the user excluded."""
    return pc.starts_with(reasons, LEFT_OUT).fill_null(False).to_numpy(zero_copy_only=False)
