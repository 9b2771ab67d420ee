"""Reads a column's cells as numbers, dates, names or lists.

A column holds text, unless its source had a type for it, as Parquet has for numbers and dates.
Every function here takes either kind, and gives the same result for both.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .literals import parse_literal
from .names import MISSING, category_key, column_key

type Cells = pa.Array | pa.ChunkedArray
#: Rewrites each text of a list in its standard form.
Respell = Callable[[list[str]], list[str]]

#: A number with no separator but a decimal point.
PLAIN = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
ISO_DATE = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}.*)?$"
#: When a list is stored as text, this character follows each of its members.
LIST_MARK = "\x1f"
#: A cell that holds a file, by its content or its name. Hugging Face datasets use the same form.
FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def holds_text(cells: Cells) -> bool:
    return cells.type in (pa.string(), pa.large_string(), pa.string_view())


def holds_numbers(cells: Cells) -> bool:
    return pa.types.is_integer(cells.type) or cells.type in (pa.float32(), pa.float64())


def holds_dates(cells: Cells) -> bool:
    return pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)


def mostly(matches: int, total: int) -> bool:
    """Says whether so few cells differ from the rest that they must be mistakes."""
    return 2 * matches > total and total - matches <= max(1, 0.05 * total)


def is_missing(cells: Cells) -> np.ndarray:
    if holds_numbers(cells):
        return ~pc.is_finite(cells).fill_null(False).to_numpy(False)
    if holds_dates(cells):
        return cells.is_null().to_numpy(False)
    return pc.is_in(pc.utf8_lower(cells.fill_null("")), pa.array(MISSING)).to_numpy(False)


def values_of(cells: Cells) -> list[Any]:
    """Returns the cells as Python values, with the lists and records that are text parsed."""

    def parsed(value: object) -> object:
        if isinstance(value, list):
            return list(map(parsed, value))
        literal = parse_literal(value) if isinstance(value, str) else None
        return value if literal is None else literal

    values = cells.to_pylist()
    return values if holds_records(cells) else list(map(parsed, values))


def holds_records(cells: Cells) -> bool:
    """Says whether the column's own type is a record or a list of records, as in Parquet."""
    return pa.types.is_struct(getattr(cells.type, "value_type", cells.type))


def as_text(cells: Cells, trim: bool = True) -> Cells:
    """Returns trimmed strings. A list is joined by LIST_MARK, and deeper values become JSON."""
    kind = cells.type
    item = getattr(kind, "value_type", None) if pa.types.is_nested(kind) else None
    if item is not None and not pa.types.is_nested(item):
        joined = pc.binary_join(cells.cast(pa.list_(pa.string())), LIST_MARK)
        # The closing mark tells a list of one from a plain cell, and an empty list from no list.
        return pc.binary_join_element_wise(joined, "", LIST_MARK)
    if pa.types.is_nested(kind):
        values = cells.to_pylist()
        return pa.array([json.dumps(v, default=str) if v else None for v in values], pa.string())
    text = without_nan(cells).cast(pa.string())
    trimmed = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed if trim else text)


def without_nan(cells: Cells) -> Cells:
    """Replaces NaN by null."""
    return pc.if_else(pc.is_nan(cells), None, cells) if pa.types.is_floating(cells.type) else cells


def to_names(cells: Cells) -> Cells:
    """Gives one name to the spellings of a category, group or series, as 'Acme' and 'ACME.'."""
    text = cells if holds_text(cells) else as_text(cells)
    return respell(text, lambda texts: list(map(category_key, texts)))


def respell(cells: Cells, rewrite: Respell) -> Cells:
    """Rewrites each distinct text once."""
    distinct = pc.unique(cells).drop_null()
    return pa.array(rewrite(distinct.to_pylist()), pa.string()).take(pc.index_in(cells, distinct))


def to_numbers(cells: Cells) -> np.ndarray:
    """Returns float64, with NaN for each cell that is not a plain, finite number."""
    if holds_dates(cells):
        return np.full(len(cells), np.nan)
    if cells.type == pa.float32():
        # Widening would turn 0.1 into 0.10000000149. Its digits give what a CSV file would hold.
        cells = cells.cast(pa.string())
    try:
        numbers = cells.cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        numbers = pc.if_else(pc.match_substring_regex(cells, PLAIN), cells, None).cast(pa.float64())
    values = numbers.to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)


def to_dates(cells: Cells) -> pd.DatetimeIndex:
    """Returns times in UTC, with NaT for each cell that is not an ISO date."""
    if holds_dates(cells):
        return pd.to_datetime(cells.to_numpy(False), utc=True)
    if holds_numbers(cells):
        return pd.to_datetime(np.full(len(cells), np.datetime64("NaT", "us")), utc=True)
    cells = pc.if_else(pc.match_substring_regex(cells, ISO_DATE), cells, None)
    return pd.to_datetime(cells.to_numpy(False), format="ISO8601", errors="coerce", utc=True)


def to_times(cells: Cells) -> np.ndarray:
    """Returns a date's seconds since 1970, a number as it is, and NaN for anything else."""
    seconds = (to_dates(cells) - pd.Timestamp(0, tz="UTC")).total_seconds().to_numpy()
    return np.where(np.isnan(seconds), to_numbers(cells), seconds)


def items(cell: str | None) -> list[str]:
    """Returns the members of a cell that holds a list, joined by LIST_MARK or as a literal.

    Any other cell counts as a list of one member.
    """
    if cell and LIST_MARK not in cell and isinstance(members := parse_literal(cell), list):
        return [
            each if isinstance(each, str) else json.dumps(each, default=str) for each in members
        ]
    if cell is None or cell == LIST_MARK:
        return []
    return cell.removesuffix(LIST_MARK).split(LIST_MARK)


def with_column(table: pa.Table, name: str, column: Cells) -> pa.Table:
    """Replaces the column of that name, or adds it."""
    if name not in table.column_names:
        return table.append_column(name, column)
    return table.set_column(table.column_names.index(name), name, column)


def concatenate(tables: list[pa.Table]) -> pa.Table:
    """Joins batches into one table. A column whose type differs between them becomes text."""
    schema = common_schema(tables)
    return pa.concat_tables(convert(table, schema) for table in tables)


def common_schema(tables: list[pa.Table]) -> pa.Schema:
    """Returns a schema that all the tables can be converted to."""
    types = {}
    schemas = [dict(zip(table.column_names, table.schema.types, strict=True)) for table in tables]
    for name in dict.fromkeys(name for schema in schemas for name in schema):
        kinds = {schema.get(name, pa.null()) for schema in schemas} - {pa.null()}
        if len(kinds) <= 1:
            types[name] = kinds.pop() if kinds else pa.null()
            continue
        types[name] = pa.string()
        if all(map(pa.types.is_nested, kinds)):  # A batch of empty lists does not show its type.
            with suppress(pa.ArrowException):
                each_kind = [pa.schema({name: kind}) for kind in kinds]
                types[name] = pa.unify_schemas(each_kind, promote_options="permissive")[0].type
    return pa.schema(types)


def convert(table: pa.Table, schema: pa.Schema) -> pa.Table:
    present = dict(zip(table.column_names, table.columns, strict=True))
    columns = []
    for field in schema:
        column = present.get(field.name, pa.nulls(len(table), field.type))
        if column.type != field.type:
            column = as_text(column) if field.type == pa.string() else column.cast(field.type)
        columns.append(column)
    return pa.table(columns, schema=schema)


def name_in(table: pa.Table, *names: str) -> str | None:
    """Returns the table's own spelling of the first of these column names that it has."""
    spellings = {column_key(name): name for name in table.column_names}
    return next((spellings[key] for key in map(column_key, names) if key in spellings), None)
