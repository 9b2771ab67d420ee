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
import re
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, suggestion
from ..secrets import hide
from ..settings import ReadingSettings
from . import ahead, cells, custom, derived, nested, split_names
from .base import (
    BOOKKEEPING,
    FEATURE,
    KEPT,
    LEFT_OUT,
    MAX_CELL_CHARACTERS,
    REASON,
    ROW,
    Observed,
    Part,
    Request,
    add_reason,
    no_reason,
)
from .cells import FILE, Cells, Respell, as_text, holds_text, respell
from .names import column_key
from .spelling import learn_spelling

#: A batch holds its split column under this name, until the words in it are resolved.
SPLIT_WORD = "\0split"


def read_rows(
    parts: list[Part],
    request: Request,
    settings: ReadingSettings,
    as_stream: bool = False,
    observed: Observed | None = None,
) -> Iterator[pa.Table]:
    """Yields the rows of all parts. The first batch of the first part decides the columns.

    Only JSON records, which often leave out a key, may add a feature later.

    A file that may hold numbers or dates as text is read to its end before its first batch is
    yielded, so that their format is inferred from all rows. `as_stream` turns that off.
    """
    conditions = custom.parse_filter(settings.filter)
    observed = observed or Observed()
    roles: dict[str, str] = {}
    assumed: dict[str, str] = {}
    kept: list[str] = []
    row_count = 0
    prefix = os.path.commonprefix([part.name for part in parts])  # noqa: RUF071
    common_folder_length = prefix.rfind(os.sep) + 1
    for part in parts:
        file = hide(part.name[common_folder_length:])
        tables = _tables(part, request, settings, [key for key, _, _ in conditions])
        head = next(tables, None)
        if head is None and part.place:
            continue
        if head is None:
            raise UserError(f"{part.name} has no rows.")
        first = _Batch(head, part)
        roles = roles or first.roles(request)
        may_lack_features = request.features and part.split == "train" and _is_json(part)
        first.check(request, {} if may_lack_features else roles)

        spelt = {column_key(name): name for name in head.column_names}
        observed.names = {role: spelt.get(key, key) for role, key in roles.items()} | observed.names
        kept = kept or first.kept_names(request)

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
            if may_lack_features and not as_stream:
                roles |= {k: v for k, v in batch.roles(request).items() if k.startswith(FEATURE)}
            batch.note_unused(request, [*roles.values(), *(c[0] for c in conditions)], observed)
            rows = batch.standard(request, roles, conditions, file, row_count)
            for name in kept:
                rows = rows.append_column(
                    KEPT + name, as_text(batch.column(column_key(name)), False)
                )
            rows = _with_given_splits(rows, part, settings, observed)
            yield request.expand(rows) if request.expand else rows
            row_count += len(table)


def _is_json(part: Part) -> bool:
    return bool(re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", part.name.lower()))


def _with_given_splits(
    rows: pa.Table, part: Part, settings: ReadingSettings, observed: Observed
) -> pa.Table:
    """Moves the rows of a training file to the splits that their split column names."""
    if SPLIT_WORD not in rows.column_names:
        return rows
    words = rows[SPLIT_WORD]
    rows = rows.drop_columns(SPLIT_WORD)
    if part.split != "train":
        return rows

    def split(word: str) -> str | None:
        return split_names.split_of(word, settings.splits)

    in_use = pc.unique(words.filter(no_reason(rows["reason"]))).drop_null().to_pylist()
    if unknown := [word for word in in_use if not split(word)]:
        observed.doubts.append(split_names.unknown_words(unknown, part.name))
    named = respell(words, lambda texts: [split(text) or "train" for text in texts])
    return cells.with_column(rows, "split", named.fill_null("train"))


def _text_columns(part: Part, keys: list[str], table: pa.Table) -> dict[str, Cells]:
    batch = _Batch(table, part)
    columns = {key: batch.column(key) for key in keys}
    return {key: column for key, column in columns.items() if holds_text(column)}


def _tables(
    part: Part, request: Request, settings: ReadingSettings, filtered: list[str]
) -> Iterator[pa.Table]:
    """Yields a part's batches that have rows, with the columns that the request names.

    `filtered` names the further columns that `data.filter` reads.
    """
    wanted = [*request.columns.values(), *request.label_columns, *filtered]

    def prepared(table: pa.Table) -> pa.Table:
        if settings.name_pattern and not request.predicting:
            table = derived.with_name_fields(table, settings.name_pattern, request)
        for function in filter(None, (part.map, settings.map)):
            table = custom.apply_map(with_whole_paths(table, part, request), function, request)
        table = nested.with_paths(table, wanted)
        if request.time_columns and "time" in request.required:
            table = derived.with_joined_time(table, request.time_columns)
        if request.features:
            table = nested.flattened(table, set(map(column_key, [*wanted, *request.ignore])))
        return table

    try:
        tables: Iterator[pa.Table] = map(prepared, filter(len, part.read()))
        yield from request.reshape(tables, request, settings) if request.reshape else tables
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
    whole = os.path.join(part.folder, path.replace("\\", "/"))
    return next((whole + end for end in part.suffixes if os.path.isfile(whole + end)), whole)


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
            not_features = map(column_key, [*request.ignore, *request.label_columns])
            taken = {*roles.values(), *not_features, ROW, REASON, ""}
            others = [key for key in sorted(self.columns) if key not in taken]
            # pandas saves its row numbers under these names.
            roles |= {FEATURE + k: k for k in others if not k.startswith(("unnamed:", "_index_"))}
        return roles

    def kept_names(self, request: Request) -> list[str]:
        fields = [field for field in self.table.schema if field.type not in (FILE, pa.binary())]
        names = [field.name for field in fields if field.name not in (ROW, REASON)]
        for name in request.kept if request.kept != "all" else ():
            if column_key(name) not in map(column_key, names):
                raise UserError(
                    f"input_columns: there is no column {name!r}. {suggestion(name, names)}"
                )
        return names if isinstance(request.kept, str) else request.kept

    def check(self, request: Request, roles: dict[str, str]) -> None:
        """Raises an error if the table lacks a column that its split needs."""
        needed = request.required | {r: key for r, key in roles.items() if r.startswith(FEATURE)}
        if self.part.split == "test":  # A test file may have no labels, as in a competition.
            needed.pop("label", None)
        if self.part.split != "train":
            needed.pop("split", None)
        attempts = [needed]
        if "label" in needed:
            attempts += [{"label": name} for name in request.label_columns]
        for columns in attempts:
            if not set(map(column_key, columns.values())) <= self.columns.keys():
                raise Request(columns, {}).missing_column(self.part.name, self.table.column_names)

    def note_unused(self, request: Request, used: list[str], observed: Observed) -> None:
        keys = {*used, *map(column_key, request.label_columns), ROW, REASON, ""}
        keys |= {key.partition(".")[0] for key in keys} | set(map(column_key, observed.unused))
        if not self.columns.keys() <= keys:
            names = self.table.column_names
            observed.unused += [name for name in names if column_key(name) not in keys]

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
        if role in request.verbatim_roles:
            return as_text(column, trim=False)
        if role in request.native_roles:
            keeps_type = not holds_text(column) and not pa.types.is_dictionary(column.type)
        else:
            is_typed = cells.holds_numbers(column) or cells.holds_dates(column)
            keeps_type = is_typed and request.is_typed(role)
        return cells.without_nan(column) if keeps_type else self.text(key)

    def times(self, key: str, request: Request) -> Cells:
        """Returns the time column. A trained model reads day numbers as it did in training."""
        times = self.cells("time", key, request)
        if request.for_trained_model and not request.dialect.get("serial_dates"):
            return times
        dates = derived.with_serials_as_dates(times, key)
        if dates is None:
            return times
        request.dialect["serial_dates"] = True
        return dates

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
            elif role == "label" and request.label_columns:
                flags = {name: self.column(column_key(name)) for name in request.label_columns}
                values[role], reason = derived.flagged_labels(flags, reason)
            elif role == "time":
                values[role] = self.times(key, request)
            else:
                values[role] = self.cells(role, key, request)
            if holds_text(values[role]):
                long = pc.greater(pc.binary_length(values[role]), 4 * MAX_CELL_CHARACTERS)
                reason = add_reason(reason, long, f"too long: {role}")
            may_be_empty = role.startswith(FEATURE) or role in ("label", "id", "split")
            if role in request.required and not may_be_empty:
                reason = add_reason(reason, values[role].is_null(), f"missing {role}")

        numbers = pa.array(np.arange(first_row, first_row + count)).cast(pa.string())
        if self.part.place:
            numbers = pc.binary_join_element_wise(self.part.place, numbers, "+")
        row = pc.coalesce(values.pop("id", ids[0]), *ids, numbers)
        files = pa.repeat(file, count)
        split = pa.repeat(self.part.split, count)
        if "split" in values:
            values[SPLIT_WORD] = values.pop("split")
        return pa.table(dict(zip(BOOKKEEPING, (row, files, split, reason), strict=True)) | values)
