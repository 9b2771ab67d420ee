"""Infers how a file writes its numbers and dates, and rewrites them in one standard form.

A file's spelling, such as 1.234,5 or 31/12/2024, is inferred from its whole columns. Its cells are
then rewritten as plain numbers and ISO dates. The rest of the pipeline therefore sees one spelling,
and files with different spellings can be mixed.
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
#: Its groups are a minus, a currency, a minus, the digits, a minus, and a unit or currency.
AMOUNT = re.compile(
    r"(-?)([$€£¥]?) ?(-?)([\d.,]*\d(?:[eE][+-]?\d+)?)(-?) ?([%$€£¥]|°?[A-Za-z]{1,4})?"
)


class Dialect(TypedDict, total=False):
    """How the files read so far write their values. A run stores it with its statistics."""

    #: The decimal marks that the files used: "point", "comma" or both.
    decimal: list[str]
    day_first: bool
    #: The columns that hold words, and never numbers or dates.
    words: list[str]
    #: Whether the time column held a spreadsheet's day numbers.
    serial_dates: bool
    #: The last three help a trained model to read new files. They are the column names given to a
    #: training file with no header, the model's classes, and whether that was a .txt file.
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
    """Returns a rewriting function for each column that needs one. An ambiguous file is refused.

    `dialect` holds what earlier files showed, which can resolve an ambiguity. It is updated with
    what this file shows: the decimal mark, the order in dates, and the columns of words.

    `assumed` is updated with the columns in which a point was taken as decimal without evidence. If
    a later file has a decimal comma in such a column, that is an error.
    """
    assumed = {} if assumed is None else assumed
    rewrites: dict[str, Respell] = {}
    amounts: dict[str, list[str]] = {}
    for name, cells in columns.items():
        values = representatives(cells).to_pylist()
        if not values or name in dialect.get("words", ()):
            continue
        parsed = [amount for amount in map(_amount, values) if amount]
        # Some values may omit a symbol such as $. A unit of letters must be on every value, because
        # it could be a multiplier or part of a name, as in 12K beside 900.
        units = {unit for _, unit in parsed}
        if not any(map(str.isalpha, units)):
            units.discard("")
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

    # A column's decimal mark comes from the first of these that shows one: the setting, the column
    # itself, the rest of its file, and the earlier files.
    file_marks = {style for numbers in amounts.values() for style in _styles_shown(numbers)}
    if len(file_marks) == 1:
        dialect.setdefault("decimal", sorted(file_marks))
    fallback = file_marks or set(dialect.get("decimal", ()))
    for name, numbers in amounts.items():
        marks = {decimal} if decimal else _styles_shown(numbers)
        marks = marks or fallback
        if len(marks) != 1 and (example := _ambiguous(numbers)):
            raise _decimal_question(f"Column {name!r} of {place} holds {example!r}")
        if marks == {"comma"}:
            if name in assumed:
                raise _decimal_question(assumed[name])
            rewrites[name] = partial(_plain_numbers, "comma")
        elif not marks:
            example = next((number for number in numbers if "." in number), None)
            if example:
                assumed.setdefault(name, f"Column {name!r} of {place} holds {example!r}")
    return rewrites


def _decimal_question(finding: str) -> UserError:
    return UserError(
        f"{finding}, where the mark could be decimal or could group thousands. Say which mark is "
        "decimal: data.decimal=point or comma."
    )


def decimal_marks(cells: pa.Array) -> list[str]:
    """Returns the decimal marks, "point" or "comma", that some cell shows beyond doubt."""
    marked = representatives(cells.filter(pc.match_substring_regex(cells, "[.,]")))
    amounts = filter(None, map(_amount, marked.to_pylist()))
    return sorted(_styles_shown(number for number, _ in amounts))


def _amount(value: str) -> tuple[str, str] | None:
    """Splits a cell into its signed number and its currency or unit. Other text gives None."""
    text = unicodedata.normalize("NFKC", value).replace("\u2212", "-").removeprefix("+")
    text = re.sub(r"^\((.*)\)$", r"-\1", text)  # In accounts, (5) means -5.
    text = re.sub(r"(?<=\d)[ '\u2019](?=\d{3}\b)", "", text)  # These group thousands.
    match = AMOUNT.fullmatch(text)
    if not match:
        return None
    minus_before, currency, minus_between, digits, minus_after, unit = match.groups("")
    number = f"-{digits}" if minus_before or minus_between or minus_after else digits
    if not any(style.fullmatch(number) for style in STYLES.values()):
        return None
    return number, currency or unit


def _styles_shown(numbers: Iterable[str]) -> set[str]:
    """Returns each decimal mark that is the only way to read one of the numbers."""
    fitting = ([name for name in STYLES if STYLES[name].fullmatch(number)] for number in numbers)
    return {names[0] for names in fitting if len(names) == 1}


def _ambiguous(numbers: list[str]) -> str | None:
    """Returns a number that can be read in two ways, if there is one.

    A number such as 1,234 is always ambiguous. A number such as 1.234 is ambiguous if the column
    also holds numbers such as 987. It is also ambiguous if the column holds both 1.200 and 45,
    because no program writes some decimals with trailing zeros and others without.
    """
    beside_hundreds = any(re.fullmatch(r"-?\d{3}", number) for number in numbers)
    has_whole = any(re.fullmatch(r"-?[1-9]\d?", number) for number in numbers)
    has_trailing_zero = any(re.search(r"\.\d\d0$", number) for number in numbers)
    marks = ",." if beside_hundreds or (has_whole and has_trailing_zero) else ","
    return next((number for number in numbers if any(mark in number for mark in marks)), None)


def _plain_numbers(style: str, values: list[str]) -> list[str]:
    marks = str.maketrans(",", ".", ".") if style == "comma" else str.maketrans("", "", ",")
    is_number = STYLES[style].fullmatch

    def plain(value: str) -> str:
        # Most cells hold a bare number, and `_amount` takes ten times as long.
        if value.isascii() and not value.startswith("+") and is_number(value):
            return value.translate(marks)
        amount = _amount(value)
        return amount[0].translate(marks) if amount and is_number(amount[0]) else value

    return list(map(plain, values))


def _date_format(
    values: list[str], place: str, day_first: bool | None, dialect: Dialect
) -> str | None:
    """Returns the values' strptime format, or None if they are ISO dates or are not dates."""
    examples = [value for value in values[:200] if re.search(r"\d\D+\d", value)][::10]
    if not examples or re.match(ISO_DATE, examples[0]):
        return None
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(v, first) for v in examples for first in (False, True)}
    patterns = {guess for guess in guesses if guess and not re.match(r"%Y.?%d", guess)}
    if short_year := re.fullmatch(r"\d\d?([./-])\d\d?\1\d\d", examples[0]):
        separator = short_year[1]
        patterns |= {separator.join(["%d", "%m", "%y"]), separator.join(["%m", "%d", "%y"])}
    parsed = {pattern: _parse(pattern, values) for pattern in sorted(patterns)}
    most_valid = max((dates.notna().sum() for dates in parsed.values()), default=0)
    best = [pattern for pattern, dates in parsed.items() if dates.notna().sum() == most_valid]
    if day_first is None:
        _check_one_order(parsed, values, place)
        day_first = dialect.get("day_first")
    if not mostly(most_valid, len(values)):
        return None
    # Dates with points, such as 01.02.2024, are taken to have the day first.
    order_is_unknown = day_first is None and "." not in examples[0]
    if order_is_unknown and not parsed[best[0]].equals(parsed[best[-1]]):
        raise UserError(
            f"{place} holds dates such as {examples[0]!r}, and none shows whether the day or the "
            "month comes first. Set data.day_first=true or false."
        )
    return best[-1] if day_first is False else best[0]  # %d sorts before %m.


def _check_one_order(parsed: dict[str, pd.DatetimeIndex], values: list[str], place: str) -> None:
    """Refuses a column that mixes day-first and month-first dates, as two joined exports may.

    In such a column, 01/02/2024 could be either.
    """
    for pattern, dates in parsed.items():
        if not re.match(r"%d.%m", pattern):
            continue
        by_day = dates.notna()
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
