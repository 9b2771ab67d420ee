"""Reads the input columns of an exported model, by the names in its settings.

export.py copies this file into the export's `usage` folder.
"""

import numpy as np

from ..sources.names import MISSING, column_key
from .runtime import Row


def column(rows: list[Row], name: str) -> list[str | None]:
    """Returns a column's cells as text, with None for those that are missing."""
    key = column_key(name.removeprefix("feature:"))
    keyed = [{column_key(header): cell for header, cell in row.items()} for row in rows]
    if not any(key in row for row in keyed):
        raise ValueError(f"The rows have no column {key!r}.")
    cells = [str(row.get(key)).strip() for row in keyed]
    return [None if cell.lower() in MISSING else cell for cell in cells]


def numbers(rows: list[Row], name: str) -> np.ndarray:
    return np.array([np.nan if cell is None else float(cell) for cell in column(rows, name)])
