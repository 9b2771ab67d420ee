"""Reads any source as batches in one standard form. Every input row appears, usable or not.

A batch has these columns:
  row             The row's id.
  file            The file that the row came from.
  split           The split that the source gives.
  reason          Why the row cannot be used, or null.
  <role>          One column for each role. A file role holds {bytes, path}.
  feature:<name>  One column for each of the source's other columns.

Text is trimmed, and is null if it is empty. Features and times keep their type if the source has
numbers or dates. If it has them as text, they are rewritten as plain numbers and ISO dates.
"""

import itertools
import os
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, suggestion
from ..secrets import hide
from ..settings import ReadingSettings
from . import ahead, cells, custom
from .base import (
    BOOKKEEPING,
    FEATURE,
    LEFT_OUT,
    MAX_CELL_CHARACTERS,
    REASON,
    ROW,
    Part,
    Request,
    add_reason,
    split_named,
)
from .cells import FILE, Cells, Respell, as_text, holds_text, respell
from .names import column_key
from .spelling import learn_spelling


def read_rows(
    parts: list[Part], request: Request, settings: ReadingSettings, as_stream: bool = False
) -> Iterator[pa.Table]:
    """Yields the rows of all parts. The first batch of the first part decides the columns.

    A file that may hold numbers or dates as text is read to its end before its first batch is
    yielded, so that their format is inferred from all rows. `as_stream` turns that off.
    """
    conditions = custom.parse_filter(settings.filter)
    roles: dict[str, str] = {}
    assumed: dict[str, str] = {}
    row_count = 0
    prefix = os.path.commonprefix([part.name for part in parts])  # noqa: RUF071
    common_folder_length = prefix.rfind(os.sep) + 1
    for part in parts:
        file = hide(part.name[common_folder_length:])
        tables = _tables(part, request, settings)
        head = next(tables, None)
        if head is None:
            raise UserError(f"{part.name} has no rows.")
        first = _Batch(head, part)
        roles = roles or first.roles(request)
        first.check(request, roles)

        typed = [key for role, key in roles.items() if request.is_typed(role)]
        typed += [key for key, sign, _ in conditions if sign in custom.COMPARISONS]
        columns = partial(_text_columns, part, typed)
        learn = partial(
            learn_spelling,
            place=part.name,
            decimal=settings.decimal,
            day_first=settings.day_first,
            dialect=request.dialect,
            assumed=assumed,
        )
        tables = itertools.chain([head], tables)
        if as_stream or part.endless or not first.may_hold_text(typed):
            with_spelling = ahead.while_reading(tables, columns, learn, part.name)
        else:
            with_spelling = ahead.after_reading_all(tables, columns, learn)
        for table, spelling in with_spelling:
            batch = _Batch(table, part, spelling)
            yield batch.standard(request, roles, conditions, file, row_count)
            row_count += len(table)


def _text_columns(part: Part, keys: list[str], table: pa.Table) -> dict[str, Cells]:
    batch = _Batch(table, part)
    columns = {key: batch.column(key) for key in keys}
    return {key: column for key, column in columns.items() if holds_text(column)}


def _tables(part: Part, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """Yields a part's batches that have rows, after applying the user's map functions."""
    try:
        for table in filter(len, part.read()):
            for function in filter(None, (part.map, settings.map)):
                table = custom.apply_map(with_whole_paths(table, part, request), function, request)
            yield table
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"Cannot read {part.name}: {error}") from error


def with_whole_paths(table: pa.Table, part: Part, request: Request) -> pa.Table:
    """Joins file names to the part's folder, so that the user's map function can open the files.

    The name as it was given stays the row's id.
    """
    for number, name in enumerate(table.column_names):
        if request.is_file_column(name) and holds_text(table[name]):
            if ROW not in table.column_names and not request.shared_role:
                table = table.append_column(ROW, table[name])
            paths = [path and _whole_path(part, path) for path in as_text(table[name]).to_pylist()]
            table = table.set_column(number, name, pa.array(paths, pa.string()))
    return table


def _whole_path(part: Part, path: str) -> str:
    return os.path.join(part.folder, path.replace("\\", "/"))


class _Batch:
    """A table as a reader made it, whose columns are looked up by their `column_key`."""

    def __init__(
        self, table: pa.Table, part: Part, spelling: dict[str, Respell] | None = None
    ) -> None:
        self.table = table
        self.part = part
        self.spelling = spelling or {}
        self.columns: dict[str, list[pa.ChunkedArray]] = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            self.columns.setdefault(column_key(name), []).append(column)

    def roles(self, request: Request) -> dict[str, str]:
        """Maps each role and each feature to the key of its column."""
        optional = {r: n for r, n in request.optional.items() if column_key(n) in self.columns}
        roles = {role: column_key(name) for role, name in (request.required | optional).items()}
        if request.features:
            for name in request.ignore:
                if column_key(name) not in self.columns:
                    hint = suggestion(column_key(name), self.columns.keys() - {ROW, REASON})
                    raise UserError(f"data.columns.ignore: there is no column {name!r}. {hint}")
            taken = {*roles.values(), *map(column_key, request.ignore), ROW, REASON, ""}
            others = [key for key in sorted(self.columns) if key not in taken]
            # pandas saves its row numbers under these names.
            roles |= {FEATURE + k: k for k in others if not k.startswith(("unnamed:", "_index_"))}
        return roles

    def check(self, request: Request, roles: dict[str, str]) -> None:
        """Raises an error if the table lacks a column that its split needs."""
        needed = request.required | {r: key for r, key in roles.items() if r.startswith(FEATURE)}
        if self.part.split == "test":  # A test file may have no labels, as in a competition.
            needed.pop("label", None)
        if self.part.split != "train":
            needed.pop("split", None)
        wanted = Request(needed, {})
        if not wanted.is_header(self.columns):
            raise wanted.missing_column(self.part.name, self.table.column_names)

    def column(self, key: str) -> pa.ChunkedArray:
        """Returns the column with this key, or nulls if there is none."""
        matches = self.columns.get(key)
        if not matches:
            return pa.chunked_array([pa.nulls(len(self.table))])
        if len(matches) == 1:
            return matches[0]
        # A JSON key may be spelt differently from record to record, so such columns are merged.
        texts = [as_text(column) for column in matches]
        values_per_row = np.sum([column.is_valid().to_numpy(False) for column in texts], 0)
        if values_per_row.max() > 1:
            raise UserError(f"{self.part.name} has two columns named {key!r}. Rename one.")
        return pc.coalesce(*texts)

    def text(self, key: str) -> Cells:
        column = as_text(self.column(key))
        return respell(column, self.spelling[key]) if key in self.spelling else column

    def cells(self, role: str, key: str, request: Request) -> Cells:
        """Returns a column in its own type where the task can use that, and otherwise as text."""
        column = self.column(key)
        if role in request.native_roles:
            keeps_type = not holds_text(column) and not pa.types.is_dictionary(column.type)
        else:
            is_typed = cells.holds_numbers(column) or cells.holds_dates(column)
            keeps_type = is_typed and request.is_typed(role)
        return cells.without_nan(column) if keeps_type else self.text(key)

    def may_hold_text(self, keys: list[str]) -> bool:
        """Says whether any of the columns is text, or is absent and may turn up as text later."""
        return any(key not in self.columns or holds_text(self.column(key)) for key in keys)

    def files(self, key: str) -> pa.Array:
        column = self.column(key)
        if pa.types.is_struct(column.type):
            files = column.to_pylist()
        elif holds_text(column):
            files = [path and {"path": path} for path in self.text(key).to_pylist()]
        else:
            files = [content and {"bytes": content} for content in column.to_pylist()]
        for file in files:
            if file and not file.get("bytes") and (path := file.get("path")):
                file["path"] = _whole_path(self.part, path)
        return pa.array(files, FILE)

    def standard(
        self,
        request: Request,
        roles: dict[str, str],
        conditions: list[tuple[str, str, str]],
        file: str,
        first_row: int,
    ) -> pa.Table:
        """Returns the batch in the standard form. `first_row` counts the rows before it."""
        reason = self.text(REASON)
        count = len(self.table)
        for key, sign, value in conditions:
            if key not in self.columns and not first_row:
                hint = suggestion(key, self.columns.keys() - {ROW, REASON})
                raise UserError(f"data.filter: there is no column {key!r}. {hint}")
            fails = ~custom.passes(self.text(key), sign, value)
            reason = add_reason(reason, fails, f"{LEFT_OUT}: by data.filter")

        values = {}
        # A row's id is the first that it has of: its `id` role, the reader's id, its file's name
        # and its number.
        ids = [self.text(ROW)]
        for role, key in roles.items():
            if role in request.file_roles:
                values[role] = self.files(key)
                if role != request.shared_role and holds_text(self.column(key)):
                    ids.append(self.text(key))
            else:
                values[role] = self.cells(role, key, request)
            if holds_text(values[role]):
                long = pc.greater(pc.binary_length(values[role]), 4 * MAX_CELL_CHARACTERS)
                reason = add_reason(reason, long, f"too long: {role}")
            may_be_empty = role.startswith(FEATURE) or role in ("label", "id", "split")
            if role in request.required and not may_be_empty:
                reason = add_reason(reason, values[role].is_null(), f"missing {role}")

        numbers = pa.array(np.arange(first_row, first_row + count)).cast(pa.string())
        row = pc.coalesce(values.pop("id", ids[0]), *ids, numbers)
        files = pa.repeat(file, count)
        split = pa.repeat(self.part.split, count)
        split_column = values.pop("split", None)
        if split_column is not None and self.part.split == "train":
            named = respell(split_column, lambda texts: [split_named(t) or "train" for t in texts])
            split = named.fill_null("train")
        return pa.table(dict(zip(BOOKKEEPING, (row, files, split, reason), strict=True)) | values)
