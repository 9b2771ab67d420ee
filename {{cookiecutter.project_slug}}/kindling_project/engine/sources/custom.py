"""Applies the user's function `data.map` and the user's condition `data.filter` to rows."""

import operator
import pkgutil
import re
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError
from . import cells
from .base import LEFT_OUT, REASON, Request
from .cells import Cells
from .names import column_key
from .records import from_records

COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
CONDITION = re.compile(r"(.+?)\s*(==|!=|>=|<=|>|<|=)\s*(.*)")


def find_function(name: str) -> Callable[[dict[str, object]], dict[str, object] | None]:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"data.map: cannot import {name} ({error}). Write module.function."
        ) from error


def apply_map(table: pa.Table, name: str, request: Request) -> pa.Table:
    """Calls the named function on each row's dictionary.

    The function returns the cells that change, or None to leave the row out.
    """
    function = find_function(name)

    def mapped(row: dict[str, object]) -> dict[str, object]:
        if row.get(REASON):
            return row
        changes = function({key: cell for key, cell in row.items() if not key.startswith("\0")})
        if changes is None:
            return row | {REASON: f"{LEFT_OUT}: by {name}"}
        return row | changes

    return next(from_records(map(mapped, table.to_pylist()), len(table), request.native_columns))


def parse_filter(text: str | None) -> list[tuple[str, str, str]]:
    """Parses 'age >= 18 and language == en|de' into (column key, operator, value) triples."""
    conditions = []
    for clause in text.split(" and ") if text else []:
        if not (match := CONDITION.fullmatch(clause.strip())):
            raise UserError(f"data.filter: write {clause!r} like 'age >= 18' or 'lang == en|de'.")
        conditions.append((column_key(match[1]), match[2], match[3].strip("'\"")))
    return conditions


def passes(column: Cells, sign: str, value: str) -> np.ndarray:
    """Returns a mask of the cells that meet a condition."""
    if sign not in COMPARISONS:
        choices = pa.array([part.strip().lower() for part in value.split("|")])
        texts = pc.utf8_lower(column.fill_null(""))
        texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$", r"\1")  # 3.0 equals 3.
        is_equal = pc.or_(pc.is_in(texts, choices), pc.is_in(column, choices)).to_numpy(False)
        return ~is_equal if sign == "!=" else is_equal
    for convert in (cells.to_numbers, cells.to_dates):
        limit = convert(pa.array([value]))[0]
        if not pd.isna(limit):
            return COMPARISONS[sign](convert(column), limit)
    raise UserError(f"data.filter: {sign} needs a number or an ISO date, and got {value!r}.")
