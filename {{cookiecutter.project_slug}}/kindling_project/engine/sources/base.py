"""What a source is asked for, and what it gives."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, listing, nearest, setting
from ..settings import ReadingSettings
from .cells import Cells
from .names import column_key
from .spelling import Dialect

#: A reader may add columns of these names: a row's default id, and why it cannot be used.
ROW, REASON = "\0row", "\0reason"
FEATURE = "feature:"
#: Reasons that start like this are the user's choice, and no fault of the data.
LEFT_OUT = "left out"
#: The columns that every row has, beside its cells.
BOOKKEEPING = ("row", "file", "split", "reason")
MAX_CELL_CHARACTERS = 10_000_000
#: A batch of rows ends at about this size in memory, where a cell costs its length and CELL_BYTES.
BATCH_BYTES, CELL_BYTES = 1 << 26, 56

Row = TypeVar("Row")

_SPLIT_WORDS = {
    "train": "train training trainset",
    "validation": "validation val valid dev devset valset",
    "test": "test testing testset",
}
SPLIT_NAMES = {word: split for split, words in _SPLIT_WORDS.items() for word in words.split()}


def split_named(path: str) -> str | None:
    """The split that a relative path names, in its first step that names exactly one."""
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
    #: Roles that describe a row, and are no input of the model.
    metadata_roles: tuple[str, ...] = ()
    #: Whether all other columns are wanted too. They arrive as "feature:<name>".
    features: bool = False
    #: The columns that must not become features.
    ignore: list[str] = field(default_factory=list)
    #: False if a function of the user's makes the columns, so that a file need not hold them.
    in_file: bool = True
    #: The roles that hold numbers or dates, apart from the features.
    typed: tuple[str, ...] = ("time",)
    #: The roles whose columns keep any type that the source has, such as lists of numbers.
    native_roles: tuple[str, ...] = ()
    #: Whether a batch also reads rows outside it, so that the data cannot be streamed.
    needs_all_rows: bool = False
    #: Whether the rows are for a model that is trained already.
    for_trained_model: bool = False
    #: Whether the rows are to be predicted, and so need no answers.
    predicting: bool = False
    layouts: tuple["Layout", ...] = field(default=(), repr=False)
    readers: Mapping[str, "Reader"] = field(default_factory=dict, repr=False)
    #: How earlier files spelt numbers and dates, for a file that is too small to show it.
    dialect: Dialect = field(default_factory=Dialect)

    @property
    def columns(self) -> dict[str, str]:
        return self.optional | self.required

    @property
    def native_columns(self) -> set[str]:
        """The keys of the columns of `native_roles`."""
        return {column_key(self.columns[r]) for r in self.native_roles if r in self.columns}

    @property
    def batch_rows(self) -> int:
        return 256 if self.file_roles else 16384

    def rows_of(self, cells: int, size: float = 0) -> int:
        """The length of a batch whose rows each have this many cells, and `size` bytes in them."""
        return max(1, min(self.batch_rows, int(BATCH_BYTES / (1 + cells * CELL_BYTES + size))))

    def is_header(self, names: Iterable[object]) -> bool:
        return set(map(column_key, self.required.values())) <= set(map(column_key, names))

    def is_file_column(self, name: str) -> bool:
        return any(column_key(name) == column_key(self.columns[role]) for role in self.file_roles)

    def missing_column(self, place: str, names: Iterable[object]) -> UserError:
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
    """A file, a folder's listing or a dataset: something that gives batches of rows."""

    name: str
    read: Callable[[], Iterator[pa.Table]]
    #: Changes whenever the rows would.
    state: object
    split: str = "train"
    #: Where file names in its cells start from.
    folder: Path = Path()
    #: A function of the user's for this part's rows alone.
    map: str | None = None
    #: A generator, which may never end.
    endless: bool = False


#: Reads one file as batches with the columns of `request.columns`. It may be compressed, which
#: decoding.open_text undoes.
Reader = Callable[[Path, Request, ReadingSettings], Iterator[pa.Table]]
#: Given a files.Finder, a folder and its files: their Parts, or None if they are not in its form.
Layout = Callable[[Any, Path, list[str]], list[Part] | None]


def in_batches(
    rows: Iterable[Row], most_rows: int, size: Callable[[Row], int]
) -> Iterator[list[Row]]:
    """Lists of up to `most_rows` rows, and fewer where their `size` would pass BATCH_BYTES."""
    batch, total = list[Row](), 0
    for row in rows:
        batch.append(row)
        total += size(row)
        if len(batch) == most_rows or total >= BATCH_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def add_reason(reasons: Cells, where: Any, reason: str) -> Cells:
    """A row keeps the first reason that it gets."""
    return pc.coalesce(reasons, pc.if_else(where, reason, pa.scalar(None, pa.string())))


def no_reason(reasons: Cells) -> np.ndarray:
    """A mask of the rows that can be used."""
    return reasons.is_null().to_numpy(zero_copy_only=False)


def is_left_out(reasons: Cells) -> np.ndarray:
    return pc.starts_with(reasons, LEFT_OUT).fill_null(False).to_numpy(zero_copy_only=False)
