"""Reads delimited text, and finds the header in it or in the rows of a spreadsheet.

The config names the columns, so the header is the first row that holds those names, and the
separator is one that makes such a row appear and fits the rows below it. Every cell stays text.
"""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from ..errors import UserError, listing, setting
from ..settings import ReadingSettings
from .base import CELL_BYTES, MAX_CELL_CHARACTERS, REASON, Request, in_batches
from .decoding import open_text, read_lines
from .names import column_key

SEPARATORS = ",;\t|"
#: A header must be among this many first rows.
HEADER_WITHIN = 50
#: Matches a cell that is blank, or is a horizontal rule such as "-----".
RULE = re.compile(r"\s*([-=_*]{3,}\s*)?")

Record = list[str]
#: The column names, and the number of records before the data.
Header = tuple[list[str], int]


def read_delimited(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """Reads a CSV file with any separator. A .txt file may instead hold one text on each line."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    with open_text(path, settings.encoding) as text:
        lines = read_lines(text, path)
        head = list(itertools.islice(lines, HEADER_WITHIN))
        separators = settings.separator or SEPARATORS
        readings = {separator: list(_records(head, separator)) for separator in separators}
        may_be_lines = ".txt" in path.name.lower() and len(request.required) == 1
        like_training = not may_be_lines or request.dialect.get("was_txt", False)
        candidates = headers(readings, request, settings, str(path), like_training)
        if may_be_lines:
            candidates = {
                separator: header
                for separator, header in candidates.items()
                if _heads_table(readings[separator], *header)
            }
        if candidates:
            separator = _best_separator(candidates, readings, path)
            names, skip = candidates[separator]
            if len(names) <= 1:
                # One column has no separator, and a comma is part of its text.
                separator = "\x1e"
            # A language model's text keeps its indent, unless a space follows every separator.
            is_padded = skip > 0 and f"{separator} " in head[skip - 1]
            keeps_spaces = bool(request.verbatim_roles) and not is_padded
            records = _records(itertools.chain(head, lines), separator, keeps_spaces)
            yield from tables(names, itertools.islice(records, skip, None), request)
        elif may_be_lines:
            records = ([line.rstrip("\r\n")] for line in itertools.chain(head, lines))
            yield from tables(list(request.required.values()), records, request)
        else:
            most_regular = max(readings.values(), key=lambda rows: _usual_width(rows)[::-1])
            raise no_header(str(path), most_regular, request, settings)


def _best_separator(
    candidates: dict[str, Header], readings: dict[str, list[Record]], path: Path
) -> str:
    """Prefers a separator that gives most rows the header's width, and then the widest header."""

    def merit(separator: str) -> tuple[bool, bool, int]:
        names, skip = candidates[separator]
        rows = [row for row in readings[separator][skip:] if any(row)]
        fitting = sum(len(row) == len(names) for row in rows)
        return len(names) > 1, 2 * fitting >= len(rows), len(names)

    def misfits(separator: str) -> int:
        names, skip = candidates[separator]
        return sum(len(row) != len(names) for row in readings[separator][skip:] if any(row))

    best = [each for each in candidates if merit(each) == max(map(merit, candidates))]
    best = [each for each in best if misfits(each) == min(map(misfits, best))]
    if len(best) == 1 or len(candidates[best[0]][0]) == 1:
        return best[0]
    if "\t" in best:  # Unlike a comma, a tab is hardly ever part of a text.
        return "\t"
    raise UserError(
        f"The rows of {path} fit the separators {listing(best)} equally well. Name the right one, "
        f"as in 'data.separator={best[-1]}'."
    )


def _records(lines: Iterable[str], separator: str, keeps_spaces: bool = False) -> Iterator[Record]:
    """Parses CSV records. An unpaired quote counts as text, so it cannot swallow later rows."""
    lines = iter(lines)
    record_lines: list[str] = []  # The parser has taken these for the current record.
    to_reparse: deque[str] = deque()

    def feed() -> Iterator[str]:
        while line := (to_reparse.popleft() if to_reparse else next(lines, "")):
            record_lines.append(line)
            yield line

    while True:
        try:
            reader = csv.reader(
                feed(), delimiter=separator, strict=True, skipinitialspace=not keeps_spaces
            )
            for record in reader:
                if separator == "\t" and len(record_lines) > 1:
                    tabs = len(record) - 1
                    if tabs and all(line.count("\t") == tabs for line in record_lines):
                        raise csv.Error("whole rows lie between two quotes")
                record_lines.clear()
                yield record
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise UserError(
                    f"The cell that starts {record_lines[0][:40]!r} is over the limit of "
                    f"{MAX_CELL_CHARACTERS:,} characters. Shorten it, or close its quote."
                ) from error
            yield _split_loosely(record_lines[0], separator)
            to_reparse.extendleft(reversed(record_lines[1:]))
            record_lines.clear()


def _split_loosely(line: str, separator: str) -> Record:
    """Splits one line into cells. Only a cell that is quoted from end to end loses its quotes."""
    separator = re.escape(separator)
    cell = rf'(?:^|[{separator}])(?: *"((?:[^"]|"")*)" *(?=[{separator}]|$)|([^{separator}]*))'
    pairs = re.findall(cell, line.rstrip("\r\n"))
    return [bare or quoted.replace('""', '"') for quoted, bare in pairs]


def _usual_width(records: list[Record]) -> tuple[int, int]:
    """Returns the commonest number of cells above one, and how many records have that number."""
    widths = Counter(len(record) for record in records if len(record) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def headers(
    readings: dict[str, list[Record]],
    request: Request,
    settings: ReadingSettings,
    place: str,
    like_training: bool = True,
) -> dict[str, Header]:
    """Returns the header of each reading that has one.

    A reading is a file's first records under one separator, or the first records of one sheet.
    If the model's training file had no header, the column names that were given for it apply here
    too, but only if this file has no header either.
    """
    in_file = _find_headers(readings, request, settings.column_names)
    training_names = request.dialect.get("column_names")
    if settings.column_names or not training_names or not like_training:
        return in_file

    # A row that holds the name of a class is data, and not a header.
    classes = set(map(column_key, request.dialect["classes"]))
    classes -= set(map(column_key, training_names))
    true_headers = {
        key: (names, skip)
        for key, (names, skip) in in_file.items()
        if classes.isdisjoint(map(column_key, names))
    }
    if true_headers and request.in_file:
        return true_headers

    inherited = _find_headers(readings, request, training_names)
    for key, (columns, _) in inherited.items():
        if len(columns) > 1 and _may_be_header(readings[key], classes):
            first = next(filter(any, readings[key]))
            raise UserError(
                f"{place} starts with {listing(first)}. If that is its header, name the columns "
                "to use, as in data.columns.text=NAME. If it is a row of data, set "
                f"{setting('data.column_names', columns)}."
            )
    return inherited


def _may_be_header(records: list[Record], classes: set[str]) -> bool:
    """Says whether the first record has only short names that are not classes and never recur."""
    first, *rest = [list(map(column_key, record)) for record in records if any(record)]
    recurs = any(name == cell for record in rest for name, cell in zip(first, record, strict=False))
    are_names = all(re.fullmatch(r"[^\W\d][\w.()]{0,30}", cell) for cell in first if cell)
    return are_names and not recurs and classes.isdisjoint(first)


def _find_headers(
    readings: dict[str, list[Record]], request: Request, names: list[str] | None
) -> dict[str, Header]:
    # A test file may lack the label. If another file lacks it, the error comes later, once the
    # file's split is known.
    unlabelled = {role: name for role, name in request.required.items() if role != "label"}
    attempts = [request, Request(unlabelled, {})] if request.in_file else [Request({}, {})]
    for wanted in attempts:
        results = {key: _header(rows, wanted, names) for key, rows in readings.items()}
        matches = {key: header for key, header in results.items() if header}
        if matches:
            return matches
    return {}


def _header(records: list[Record], wanted: Request, names: list[str] | None) -> Header | None:
    """Finds the header of one reading.

    `names` are the column names given for a file with no header. They are ignored if the first
    record has the wanted columns and includes one of these names.
    """
    width = _usual_width(records)[0]
    first = set(map(column_key, records[0] if records else ()))
    if names and (not wanted.is_header(first) or first.isdisjoint(map(column_key, names))):
        if len(names) not in (1, width):  # A file to predict on may have only the needed columns.
            needed = set(map(column_key, wanted.required.values()))
            names = [name for name in names if column_key(name) in needed]
            if len(names) != width or width == 1:
                return None
        return (names, 0) if wanted.is_header(names) else None
    for number, record in enumerate(records):
        is_header = wanted.is_header(record) if wanted.required else _is_header_like(record, width)
        if is_header:
            return record, number + 1
    return None


def _heads_table(records: list[Record], names: list[str], skip: int) -> bool:
    """Tells a real header in a .txt file from a line of text that happens to name a column."""
    if not skip:  # The names come from data.column_names, and not from the file.
        return True
    widths = [len(record) for record in records[skip:] if any(record)]
    if len(names) == 1:
        return not any(map(any, records[: skip - 1]))
    return len(widths) < 2 * widths.count(len(names))


def _is_header_like(record: Record, width: int) -> bool:
    """Says whether a record could be the header, for when no column name is known.

    A cell must not hold another separator, or the commas of `1,5;2,5` would make three columns.
    """
    return _is_full(record, width) and not any(";" in cell or "\t" in cell for cell in record)


def _is_full(record: Record, width: int) -> bool:
    """Says whether a record has `width` cells, and more than half of them are filled."""
    return len(record) == width and 2 * sum(map(bool, record)) > width


def no_header(
    place: str, records: list[Record], request: Request, settings: ReadingSettings
) -> UserError:
    """Returns the error that explains why no header was found."""
    records = [record for record in records if any(map(str.strip, record))]
    if not records:
        return UserError(f"{place} is empty.")
    width = _usual_width(records)[0]
    names = settings.column_names
    if names and len(names) != width:
        return UserError(f"data.column_names has {len(names)} names; {place} has {width} columns.")
    first = next((row for row in records if _is_full(row, width)), records[0])
    return request.missing_column(place, names or first)


def _size(record: Record) -> int:
    return len("".join(record)) + CELL_BYTES * len(record)


def tables(names: list[str], records: Iterable[Record], request: Request) -> Iterator[pa.Table]:
    """Turns records into tables of text.

    Blank rows and horizontal rules are skipped. A row of the wrong width is kept, with a reason.
    """
    width = len(names)
    named_width = max(place for place, name in enumerate(names) if name.strip()) + 1
    has_unnamed = width > named_width
    rows = (row for row in records if len(row) == width == 1 or not all(map(RULE.fullmatch, row)))
    for batch in in_batches(rows, request.batch_rows, _size):
        # Unnamed last columns are in use if at least half of the rows fill them. Otherwise they
        # come from a trailing separator in the header, and should be empty.
        used_width = width
        if has_unnamed and 2 * sum(any(row[named_width:]) for row in batch) < len(batch):
            used_width = named_width
        reasons: list[str | None] = [None] * len(batch)
        for number, row in enumerate(batch):
            if len(row) != width or has_unnamed:
                has_extra_cells = any(map(str.strip, row[used_width:]))
                if len(row) < named_width or has_extra_cells:
                    reasons[number] = f"wrong number of cells: {len(row)} for {named_width} columns"
                batch[number] = (row + [""] * width)[:width]
            elif row == names:
                reasons[number] = "repeats the header"
        last = batch[-1]
        if request.features and column_key(last[0]).rstrip(":") in ("total", "grand_total", "sum"):
            reasons[-1] = "a row of totals"
        columns = [pa.array(column, pa.string()) for column in zip(*batch, strict=True)]
        yield pa.table([*columns, pa.array(reasons, pa.string())], [*names, REASON])
