"""Numbers and dates as people spell them.

A file's spelling is learnt from its whole columns, and its cells are rewritten as plain numbers and
ISO dates. So the rest of the pipeline knows one spelling, and files spelt differently can be mixed.
"""

import re
import unicodedata
import warnings
from collections.abc import Iterable
from functools import partial
from typing import TypedDict

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from ..errors import UserError
from .cells import ISO_DATE, PLAIN, Cells, Respell, mostly
from .samples import EACH_FORM, representatives

STYLES = {
    "point": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d*)(\.\d+)?([eE][+-]?\d+)?"),
    "comma": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d+)?([eE][+-]?\d+)?"),
}
AMOUNT = re.compile(
    r"(-?)([$€£¥]?) ?(-?)([\d.,]*\d(?:[eE][+-]?\d+)?)(-?) ?([%$€£¥]|°?[A-Za-z]{1,4})?"
)


class Dialect(TypedDict, total=False):
    """How the files that were read so far spell things. A run stores it with its statistics."""

    #: The decimal marks that they showed: "point", "comma" or both.
    decimal: list[str]
    day_first: bool
    #: The columns that hold words, and never numbers or dates.
    words: list[str]
    #: For a trained model's new files: the names that were given to a training file with no
    #: header, the model's classes, and whether the training file was a .txt file.
    column_names: list[str]
    classes: list[str]
    was_txt: bool


def learn_spelling(
    columns: dict[str, Cells],
    place: str,
    decimal: str | None,
    day_first: bool | None,
    dialect: Dialect,
    assumed: dict[str, str] | None = None,
) -> dict[str, Respell]:
    """How to rewrite each column that needs it. A file that can be read two ways is refused.

    `dialect` holds what earlier files showed, which settles such a file, and gains what this one
    shows: the decimal mark, the order in dates, and the columns that are words. `assumed` gains the
    columns in which nothing showed that a point is decimal, so that a later file can object.
    """
    assumed = {} if assumed is None else assumed
    rewrites: dict[str, Respell] = {}
    amounts: dict[str, list[str]] = {}
    for name, cells in columns.items():
        values = representatives(cells).to_pylist()
        if not values or name in dialect.get("words", ()):
            continue
        parsed = [amount for amount in map(_amount, values) if amount]
        # A letter may be a multiplier or part of a name, as in 900 beside 12K, so all must have it.
        units = {unit for _, unit in parsed}
        units -= set() if any(map(str.isalpha, units)) else {""}
        if mostly(len(parsed), len(values)) and len(units) < 2:
            amounts[name] = [number for number, _ in parsed]
            if not all(re.match(PLAIN, value) for value in values):
                rewrites[name] = partial(_plain_numbers, "point")
        elif pattern := _date_format(values, f"Column {name!r} of {place}", day_first, dialect):
            rewrites[name] = partial(_iso_dates, pattern)
            if pattern.startswith(("%d", "%m")):
                dialect.setdefault("day_first", pattern.startswith("%d"))
        elif not any(re.match(f"{ISO_DATE}|{PLAIN}", value) for value in values):
            dialect.setdefault("words", []).append(name)
    in_file = {style for numbers in amounts.values() for style in _styles_shown(numbers)}
    if len(in_file) == 1:
        dialect.setdefault("decimal", sorted(in_file))
    in_file = in_file or set(dialect.get("decimal", ()))
    for name, numbers in amounts.items():
        shown = {decimal} if decimal else _styles_shown(numbers) or in_file
        if len(shown) != 1 and (example := _ambiguous(numbers)):
            raise _decimal_question(f"Column {name!r} of {place} holds {example!r}")
        if shown == {"comma"} and name in assumed:
            raise _decimal_question(assumed[name])
        if not shown and (example := next((n for n in numbers if "." in n), None)):
            assumed.setdefault(name, f"Column {name!r} of {place} holds {example!r}")
        if shown == {"comma"}:
            rewrites[name] = partial(_plain_numbers, "comma")
    return rewrites


def _decimal_question(finding: str) -> UserError:
    return UserError(
        f"{finding}, where the mark could be decimal or could group thousands. Say which mark is "
        "decimal: data.decimal=point or comma."
    )


def decimal_marks(cells: pa.Array) -> list[str]:
    """Those that some cell can only be read with."""
    marked = representatives(cells.filter(pc.match_substring_regex(cells, "[.,]")))
    amounts = filter(None, map(_amount, marked.to_pylist()))
    return sorted(_styles_shown(number for number, _ in amounts))


def _amount(value: str) -> tuple[str, str] | None:
    """A cell's signed digits and marks, and its currency or unit."""
    text = unicodedata.normalize("NFKC", value).replace("\u2212", "-").removeprefix("+")
    text = re.sub(r"(?<=\d)[ '\u2019](?=\d{3}\b)", "", re.sub(r"^\((.*)\)$", r"-\1", text))
    if not (match := AMOUNT.fullmatch(text)):
        return None
    number = f"-{match[4]}" if match[1] or match[3] or match[5] else match[4]
    fits = any(style.fullmatch(number) for style in STYLES.values())
    return (number, match[2] or match[6] or "") if fits else None


def _styles_shown(numbers: Iterable[str]) -> set[str]:
    """The decimal marks that some number can only be read with."""
    fitting = ([name for name in STYLES if STYLES[name].fullmatch(number)] for number in numbers)
    return {names[0] for names in fitting if len(names) == 1}


def _ambiguous(numbers: list[str]) -> str | None:
    """A number that can be read two ways, as 1,234 always can.

    The point in 1.234 may group thousands if the column also holds numbers such as 987. It may too
    if 1.200 stands beside 45, since no program writes decimals with and without trailing zeros.
    """
    beside_hundreds = any(re.fullmatch(r"-?\d{3}", number) for number in numbers)
    has_whole = any(re.fullmatch(r"-?[1-9]\d?", number) for number in numbers)
    has_trailing_zero = any(re.search(r"\.\d\d0$", number) for number in numbers)
    marks = ",." if beside_hundreds or (has_whole and has_trailing_zero) else ","
    return next((number for number in numbers if any(mark in number for mark in marks)), None)


def _plain_numbers(style: str, values: list[str]) -> list[str]:
    marks = str.maketrans(",", ".", ".") if style == "comma" else str.maketrans("", "", ",")
    return [
        amount[0].translate(marks) if amount and STYLES[style].fullmatch(amount[0]) else value
        for value, amount in zip(values, map(_amount, values), strict=True)
    ]


def _date_format(
    values: list[str], place: str, day_first: bool | None, dialect: Dialect
) -> str | None:
    examples = [value for value in values[:200] if re.search(r"\d\D+\d", value)][::10]
    if not examples or re.match(ISO_DATE, examples[0]):
        return None
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(v, first) for v in examples for first in (False, True)}
    patterns = {guess for guess in guesses if guess and not re.match(r"%Y.?%d", guess)}
    if short_year := re.fullmatch(r"\d\d?([./-])\d\d?\1\d\d", examples[0]):
        patterns |= {short_year[1].join(["%d", "%m", "%y"]), short_year[1].join(["%m", "%d", "%y"])}
    read = {pattern: _parse(pattern, values) for pattern in sorted(patterns)}
    most = max((dates.notna().sum() for dates in read.values()), default=0)
    best = [pattern for pattern, dates in read.items() if dates.notna().sum() == most]
    if day_first is None:
        _check_one_order(read, values, place)
        day_first = dialect.get("day_first")
    if not mostly(most, len(values)):
        return None
    if day_first is None and "." not in examples[0] and not read[best[0]].equals(read[best[-1]]):
        raise UserError(
            f"{place} holds dates such as {examples[0]!r}, and none shows whether the day or the "
            "month comes first. Set data.day_first=true or false."
        )
    return best[-1] if day_first is False else best[0]  # %d sorts before %m


def _check_one_order(read: dict[str, pd.DatetimeIndex], values: list[str], place: str) -> None:
    """Where both orders occur, as in two exports that were joined, 01/02/2024 could be either."""
    for pattern in [pattern for pattern in read if re.match(r"%d.%m", pattern)]:
        by_day = read[pattern].notna()
        by_month = _parse(f"%m{pattern[2]}%d{pattern[5:]}", values).notna()
        only_day, only_month = by_day & ~by_month, by_month & ~by_day
        if min(only_day.sum(), only_month.sum()) >= EACH_FORM:
            raise UserError(
                f"{place} holds both {values[only_day.argmax()]!r} and "
                f"{values[only_month.argmax()]!r}. Write all its dates in one order."
            )


def _parse(pattern: str, values: list[str]) -> pd.DatetimeIndex:
    return pd.to_datetime(values, format=pattern, errors="coerce", utc=True)


def _iso_dates(pattern: str, values: list[str]) -> list[str]:
    pairs = zip(values, _parse(pattern, values), strict=True)
    return [value if pd.isna(date) else date.isoformat() for value, date in pairs]
