"""The user's own say over rows: `data.map`, a function, and `data.filter`, a condition."""

import operator
import pkgutil
import re
from collections.abc import Callable
from typing import Any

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


def find_function(name: str) -> Callable[[dict[str, Any]], Any]:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"data.map: cannot import {name} ({error}). Write module.function."
        ) from error


def apply_map(table: pa.Table, name: str, request: Request) -> pa.Table:
    """The function gets a row's dictionary, and returns changed cells or None to leave it out."""
    function = find_function(name)

    def mapped(row: dict[str, Any]) -> dict[str, Any]:
        if row.get(REASON):
            return row
        changes = function({key: cell for key, cell in row.items() if not key.startswith("\0")})
        return row | ({REASON: f"{LEFT_OUT}: by {name}"} if changes is None else changes)

    return next(from_records(map(mapped, table.to_pylist()), len(table), request.native_columns))


def parse_filter(text: str | None) -> list[tuple[str, str, str]]:
    """'age >= 18 and language == en|de' as (column, operator, value)."""
    conditions = []
    for clause in text.split(" and ") if text else []:
        if not (match := CONDITION.fullmatch(clause.strip())):
            raise UserError(f"data.filter: write {clause!r} like 'age >= 18' or 'lang == en|de'.")
        conditions.append((column_key(match[1]), match[2], match[3].strip("'\"")))
    return conditions


def passes(column: Cells, sign: str, value: str) -> np.ndarray:
    if sign not in COMPARISONS:
        choices = pa.array([part.strip().lower() for part in value.split("|")])
        texts = pc.replace_substring_regex(
            pc.utf8_lower(column.fill_null("")), r"^(-?\d+)\.0+$", r"\1"
        )
        either = pc.or_(pc.is_in(texts, choices), pc.is_in(column, choices))
        return either.to_numpy(False) ^ (sign == "!=")
    for convert in (cells.to_numbers, cells.to_dates):
        limit = convert(pa.array([value]))[0]
        if not pd.isna(limit):
            return COMPARISONS[sign](convert(column), limit)
    raise UserError(f"data.filter: {sign} needs a number or an ISO date, and got {value!r}.")
