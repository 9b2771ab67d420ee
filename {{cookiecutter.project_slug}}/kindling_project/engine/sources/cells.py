"""Cells are text. These read them as names, numbers, dates and lists."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .names import MISSING, category_key

Respell = Callable[[list[str]], list[str]]
Cells: TypeAlias = pa.Array | pa.ChunkedArray

PLAIN = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
ISO_DATE = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}.*)?$"
#: Joins the members of a cell that was a list in its file.
LIST_MARK = "\x1f"


def mostly(matches: int, total: int) -> bool:
    """Whether so few cells differ from the rest that they must be slips."""
    return 2 * matches > total and total - matches <= max(1, 0.05 * total)


def is_missing(cells: Cells) -> np.ndarray:
    return pc.is_in(pc.utf8_lower(cells.fill_null("")), pa.array(MISSING)).to_numpy(False)


def to_names(cells: Cells) -> Cells:
    """Equal for the spellings of one category, group or series, such as 'Acme' and 'ACME.'."""
    return respell(cells, lambda texts: list(map(category_key, texts)))


def respell(cells: Cells, rewrite: Respell) -> Cells:
    distinct = pc.unique(cells).drop_null()
    return pa.array(rewrite(distinct.to_pylist()), pa.string()).take(pc.index_in(cells, distinct))


def to_numbers(cells: Cells) -> np.ndarray:
    """float64, with NaN for each cell that is not a plain, finite number."""
    try:
        numbers = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        numbers = pc.if_else(pc.match_substring_regex(cells, PLAIN), cells, None).cast(pa.float64())
    values = numbers.to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)


def to_dates(cells: Cells) -> pd.DatetimeIndex:
    """In UTC, with NaT for each cell that is not an ISO date."""
    cells = pc.if_else(pc.match_substring_regex(cells, ISO_DATE), cells, None)
    return pd.to_datetime(cells.to_numpy(False), format="ISO8601", errors="coerce", utc=True)


def to_times(cells: Cells) -> np.ndarray:
    """A date's seconds since 1970, a number as it is, and NaN for anything else."""
    seconds = (to_dates(cells) - pd.Timestamp(0, tz="UTC")).total_seconds().to_numpy()
    return np.where(np.isnan(seconds), to_numbers(cells), seconds)


def items(cell: str | None) -> list[str]:
    """The members of a cell that was a list, or is one written as JSON. Else the cell alone."""
    if cell and cell.startswith("[") and LIST_MARK not in cell:
        with suppress(ValueError, RecursionError):
            members = json.loads(cell)
            return [member if isinstance(member, str) else json.dumps(member) for member in members]
    if cell is None or cell == LIST_MARK:
        return []
    return cell.removesuffix(LIST_MARK).split(LIST_MARK)


def with_column(table: pa.Table, name: str, column: Cells) -> pa.Table:
    """Replaces the column of that name."""
    return table.set_column(table.column_names.index(name), name, column)
