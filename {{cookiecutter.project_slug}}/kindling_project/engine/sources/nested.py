"""Makes columns of the values inside nested records, with dotted names such as meta.label."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import cells
from .cells import FILE, Cells
from .literals import parse_literal
from .names import column_key
from .records import to_column

#: A longer list of numbers is not spread into columns.
MAX_WIDTH = 4096
_ABSENT = object()


def with_paths(table: pa.Table, names: Iterable[str]) -> pa.Table:
    """Adds a column for each dotted name that leads into one of the table's columns."""
    columns = {column_key(name): name for name in table.column_names}
    parsed: dict[str, list[Any]] = {}
    for key in map(column_key, names):
        steps = key.split(".")
        depths = [n for n in range(len(steps) - 1, 0, -1) if ".".join(steps[:n]) in columns]
        if key in columns or not depths:
            continue
        outer = columns[".".join(steps[: depths[0]])]
        if outer not in parsed:
            parsed[outer] = cells.values_of(table[outer])
        values = [_follow(value, steps[depths[0] :]) for value in parsed[outer]]
        if any(value is not _ABSENT for value in values):
            column = to_column([None if value is _ABSENT else value for value in values])
            table = table.append_column(key, column)
            columns[key] = key
    return table


def _follow(value: Any, steps: list[str]) -> object:
    """A number picks an item of a list, and a name is looked up in each of its items."""
    if not steps:
        return value
    step, *rest = steps
    if isinstance(value, dict):
        matches = (item for name, item in value.items() if column_key(name) == step)
        return _follow(next(matches, _ABSENT), rest)
    if not isinstance(value, list):
        return _ABSENT
    if step.isdecimal():
        return _follow(value[int(step)], rest) if int(step) < len(value) else _ABSENT
    return [item for item in (_follow(each, steps) for each in value) if item is not _ABSENT]


def flattened(table: pa.Table, kept: set[str]) -> pa.Table:
    """Spreads records and lists of numbers into columns, except in the columns with `kept` keys."""
    names, columns = [], []
    for name, column in zip(table.column_names, table.columns, strict=True):
        spread = [(name, column)] if column_key(name) in kept else _spread(name, column)
        for leaf_name, leaf in spread:
            if leaf_name == name or leaf_name not in table.column_names:
                names.append(leaf_name)
                columns.append(leaf)
    return pa.table(columns, names)


def _spread(name: str, column: Cells) -> Iterator[tuple[str, Cells]]:
    children = _children(column)
    if not children:
        yield name, column
    for key, child in children.items():
        yield from _spread(f"{name}.{key}", child)


def _children(column: Cells) -> dict[str, Cells]:
    """Returns the fields of a column's records, or the items of its equal lists of numbers."""
    kind = column.type
    if pa.types.is_struct(kind):
        return {} if kind == FILE else {f.name: pc.struct_field(column, f.name) for f in kind}
    if cells.holds_text(column):
        first = next((text for text in column[:100].to_pylist() if text), "")
        if parse_literal(first.strip()) is None:
            return {}
        values = cells.values_of(cells.as_text(column))
        filled = [value for value in values if value is not None]
        if all(isinstance(value, dict) for value in filled):
            keys = dict.fromkeys(key for value in filled for key in value)
            if len(keys) > MAX_WIDTH:
                return {}
            return {key: to_column([(value or {}).get(key) for value in values]) for key in keys}
        return _items(to_column(values)) if all(isinstance(v, list) for v in filled) else {}
    return _items(column) if hasattr(kind, "value_field") else {}


def _items(lists: Cells) -> dict[str, Cells]:
    lengths = pc.unique(pc.list_value_length(lists)).drop_null().to_pylist()
    if len(lengths) != 1 or not 1 < lengths[0] <= MAX_WIDTH:
        return {}
    members = pc.list_flatten(lists).drop_null()
    is_numeric_text = cells.holds_text(members) and not np.isnan(cells.to_numbers(members)).any()
    if not (cells.holds_numbers(members) or is_numeric_text):
        return {}
    return {str(place): pc.list_element(lists, place) for place in range(lengths[0])}
