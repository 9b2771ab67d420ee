"""Columns that the source does not have as such: from file names, from flags and from serials."""

import posixpath
import re
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError
from . import cells
from .base import REASON, ROW, Request, add_reason
from .cells import LIST_MARK, Cells
from .names import column_key

TRUE = ("1", "1.0", "true", "yes", "y", "x")
FALSE = ("0", "0.0", "false", "no", "n")
#: A spreadsheet counts days from this one. SERIALS are those of the years 1970 to 2099.
SERIAL_ORIGIN = "1899-12-30"
SERIALS = (25569, 73050)
MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
MONTH_NUMBERS = {name: str(number) for number, name in enumerate(MONTHS.split(), 1)}
DATE_NAME = re.compile(r"date|datum|fecha|(^|_)day($|_)")


@cache
def name_regex(pattern: str) -> re.Pattern[str]:
    """Compiles `data.name_pattern`, in which {name} is a field and * is any text."""
    pieces = re.split(r"(\{[^\W\d]\w*\}|\*)", pattern)
    fields = [piece for piece in pieces[1::2] if piece != "*"]
    if not fields or len(set(fields)) < len(fields):
        raise UserError(
            "data.name_pattern needs one or more distinct fields, as in {label}_{group}_*."
        )
    regex = ""
    for number, piece in enumerate(pieces):
        if number % 2 == 0:
            regex += re.escape(piece)
        else:
            regex += "[^/]*" if piece == "*" else f"(?P<{piece[1:-1]}>[^/]+?)"
    return re.compile(regex)


def with_name_fields(table: pa.Table, pattern: str, request: Request) -> pa.Table:
    """Adds a column for each field of a pattern. It is matched to the end of each file's path."""
    regex = name_regex(pattern)
    holders = [name for name in table.column_names if request.is_file_column(name)]
    holders = [name for name in (*holders, ROW) if name in table.column_names]
    holders = [name for name in holders if cells.holds_text(table[name])]
    if not holders:
        raise UserError("data.name_pattern needs rows that are files, each with a name.")
    matches = []
    for path in table[holders[0]].to_pylist():
        steps = (path or "").replace("\\", "/").split("/")
        ending = "/".join(steps[-1 - pattern.count("/") :])
        matches.append(regex.fullmatch(posixpath.splitext(ending)[0]) or regex.fullmatch(ending))
    fields = set(map(column_key, regex.groupindex))
    table = table.drop_columns([name for name in table.column_names if column_key(name) in fields])
    for field in regex.groupindex:
        values = [match[field] if match else None for match in matches]
        table = table.append_column(field, pa.array(values, pa.string()))
    reasons = table[REASON] if REASON in table.column_names else pa.nulls(len(table), pa.string())
    unmatched = np.array([match is None for match in matches])
    reasons = add_reason(reasons, unmatched, "its name does not fit data.name_pattern")
    return cells.with_column(table, REASON, reasons)


def flagged_labels(flags: dict[str, Cells], reasons: Cells) -> tuple[Cells, Cells]:
    """Turns one 0/1 column for each label into lists of names. Also returns the rows' reasons.

    An empty cell counts as 0, unless the table has no flag at all, as a test file may not.
    """
    pieces = []
    is_blank = True
    for name, column in flags.items():
        text = pc.utf8_lower(cells.as_text(column))
        is_true = pc.is_in(text, pa.array(TRUE))
        is_known = pc.is_in(text, pa.array([*TRUE, *FALSE, None]))
        reasons = add_reason(reasons, pc.invert(is_known), f"a label's flag is not 0 or 1: {name}")
        pieces.append(pc.if_else(is_true, name + LIST_MARK, ""))
        is_blank = is_blank and text.null_count == len(text)
    if is_blank:
        return pa.nulls(len(reasons), pa.string()), reasons
    joined = pc.binary_join_element_wise(*pieces, "")
    return pc.if_else(pc.equal(joined, ""), LIST_MARK, joined), reasons


def with_joined_time(table: pa.Table, names: list[str]) -> pa.Table:
    """Puts the time that several columns spell into the first of them, and drops the others.

    The first is a year or a date. The others are its smaller parts, in order.
    """
    found = [cells.name_in(table, name) for name in names]
    for name, own in zip(names, found, strict=True):
        if not own:
            raise Request({"time": name}, {}).missing_column("The data", table.column_names)
    first, *parts = (
        cells.as_text(table[name]).to_pandas().str.removesuffix(".0") for name in found
    )
    if first.dropna().str.fullmatch(r"\d{4}").mean() < 0.5:
        dates = first.str.replace(r"[T ]00:00(:00(\.0+)?)?$", "", regex=True)
    elif "week" in column_key(names[1]):
        weeks = first + "-" + parts.pop(0) + "-1"
        dates = pd.to_datetime(weeks, format="%G-%V-%u", errors="coerce").dt.strftime("%Y-%m-%d")
    else:
        months = parts.pop(0)
        months = months.str[:3].str.lower().map(MONTH_NUMBERS).fillna(months)
        if "quarter" in column_key(names[1]):
            months = months.str[-1].map({"1": "1", "2": "4", "3": "7", "4": "10"})
        days = parts.pop(0).str.zfill(2) if parts else "01"
        dates = first + "-" + months.astype(first.dtype).str.zfill(2) + "-" + days
    if parts:
        clock = parts[0].str.zfill(2)
        for part in parts[1:]:
            clock = clock + ":" + part.str.zfill(2)
        dates = dates + " " + clock.where(clock.str.contains(":", na=True), clock + ":00")
    table = table.drop_columns(found[1:])
    return cells.with_column(table, str(found[0]), pa.array(dates, pa.string()))


def with_serials_as_dates(times: Cells, name: str) -> Cells | None:
    """Rewrites a spreadsheet's day numbers as ISO dates. Returns None if there are none.

    Numbers count as such if they lie among dates, or if the column is named like a date.
    """
    if cells.holds_dates(times):
        return None
    numbers = cells.to_numbers(times)
    is_number = ~np.isnan(numbers)
    serials = numbers[is_number]
    if not len(serials) or serials.min() < SERIALS[0] or serials.max() > SERIALS[1]:
        return None
    if not DATE_NAME.search(name) and not cells.to_dates(times).notna().any():
        return None
    dates = pd.to_datetime(numbers, unit="D", origin=SERIAL_ORIGIN).round("s")
    spelt = pa.array(dates.strftime("%Y-%m-%dT%H:%M:%S"), pa.string())
    return pc.if_else(is_number, spelt, cells.as_text(times))
