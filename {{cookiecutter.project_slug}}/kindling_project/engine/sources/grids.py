"""Tables that people type and export: delimited text, and the rows of spreadsheets.py.

The config names the columns, so the header is the first row that holds those names, and the
separator is the one that makes such a row appear. Every cell stays text.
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
HEADER_WITHIN = 50
RULE = re.compile(r"\s*([-=_*]{3,}\s*)?")

Record = list[str]
Headers = dict[str, tuple[list[str], int]]


def read_delimited(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    with open_text(path, settings.encoding) as text:
        lines = read_lines(text, path)
        head = list(itertools.islice(lines, HEADER_WITHIN))
        readings = {mark: list(_records(head, mark)) for mark in SEPARATORS}
        may_be_lines = ".txt" in path.name.lower() and len(request.required) == 1
        like_training = not may_be_lines or request.dialect.get("was_txt", False)
        found = headers(readings, request, settings, str(path), like_training)
        if may_be_lines:
            found = {mark: own for mark, own in found.items() if _heads_table(readings[mark], *own)}
        if found:
            mark = max(found, key=lambda mark: len(found[mark][0]))
            names, skip = found[mark]
            # With one column there is no separator, and a comma is part of the text.
            records = _records(itertools.chain(head, lines), mark if len(names) > 1 else "\x1e")
            yield from tables(names, itertools.islice(records, skip, None), request)
        elif may_be_lines:
            records = ([line.rstrip("\r\n")] for line in itertools.chain(head, lines))
            yield from tables(list(request.required.values()), records, request)
        else:
            widest = max(readings.values(), key=lambda rows: _usual_width(rows)[::-1])
            raise no_header(str(path), widest, request, settings)


def _records(lines: Iterable[str], mark: str) -> Iterator[Record]:
    """CSV records. Where quotes do not pair up, a line's quotes are text and swallow no rows."""
    lines, returned, taken = iter(lines), deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while line := (returned.popleft() if returned else next(lines, "")):
            taken.append(line)
            yield line

    while True:
        try:
            for record in csv.reader(feed(), delimiter=mark, strict=True, skipinitialspace=True):
                tabs = len(record) - 1 if mark == "\t" and len(taken) > 1 else 0
                if tabs and all(line.count("\t") == tabs for line in taken):
                    raise csv.Error("whole rows lie between two quotes")
                taken.clear()
                yield record
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise UserError(
                    f"The cell that starts {taken[0][:40]!r} is over the limit of "
                    f"{MAX_CELL_CHARACTERS:,} characters. Shorten it, or close its quote."
                ) from error
            yield _split_loosely(taken[0], mark)
            returned.extendleft(reversed(taken[1:]))
            taken.clear()


def _split_loosely(line: str, mark: str) -> Record:
    """One line's cells. Only a cell that is quoted from end to end loses its quotes."""
    cell = rf'(?:^|[{mark}])(?: *"((?:[^"]|"")*)" *(?=[{mark}]|$)|([^{mark}]*))'
    pairs = re.findall(cell, line.rstrip("\r\n"))
    return [bare or quoted.replace('""', '"') for quoted, bare in pairs]


def _usual_width(records: list[Record]) -> tuple[int, int]:
    """The commonest number of cells, above one if possible, and how many records have it."""
    widths = Counter(len(record) for record in records if len(record) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def headers(
    readings: dict[str, list[Record]],
    request: Request,
    settings: ReadingSettings,
    place: str,
    like_training: bool = True,
) -> Headers:
    """For each reading that has one: its columns' names, and the records before its data.

    The names that were given for a training file with no header apply only if this has none.
    """
    found = _find_headers(readings, request, settings.column_names)
    names = request.dialect.get("column_names")
    if settings.column_names or not names or not like_training:
        return found
    classes = set(map(column_key, request.dialect["classes"])) - set(map(column_key, names))
    own = {
        k: header for k, header in found.items() if classes.isdisjoint(map(column_key, header[0]))
    }
    if own and request.in_file:
        return own
    found = _find_headers(readings, request, names)
    for key, (columns, _) in found.items():
        if len(columns) > 1 and _may_be_header(readings[key], classes):
            first = next(filter(any, readings[key]))
            raise UserError(
                f"{place} starts with {listing(first)}. If that is its header, name the columns "
                "to use, as in data.columns.text=NAME. If it is a row of data, set "
                f"{setting('data.column_names', columns)}."
            )
    return found


def _may_be_header(records: list[Record], classes: set[str]) -> bool:
    """Whether the first record holds only short names that are no classes, and do not recur."""
    first, *rest = [list(map(column_key, record)) for record in records if any(record)]
    recurs = any(cell == own for record in rest for cell, own in zip(first, record, strict=False))
    are_names = all(re.fullmatch(r"[^\W\d][\w.()]{0,30}", cell) for cell in first if cell)
    return are_names and not recurs and classes.isdisjoint(first)


def _find_headers(
    readings: dict[str, list[Record]], request: Request, names: list[str] | None
) -> Headers:
    # A test file may lack the label. For another file, that is reported once its split is known.
    unlabelled = Request({r: n for r, n in request.required.items() if r != "label"}, {})
    for wanted in (request, unlabelled) if request.in_file else (Request({}, {}),):
        headers = {key: _header(rows, wanted, names) for key, rows in readings.items()}
        if found := {key: header for key, header in headers.items() if header}:
            return found
    return {}


def _header(
    records: list[Record], wanted: Request, names: list[str] | None
) -> tuple[list[str], int] | None:
    width = _usual_width(records)[0]
    first = set(map(column_key, records[0] if records else ()))
    if names and not (wanted.is_header(first) and first & set(map(column_key, names))):
        if len(names) not in (1, width):  # a file to predict on may have only the needed columns
            needed = set(map(column_key, wanted.required.values()))
            names = [name for name in names if column_key(name) in needed]
            if not len(names) == width > 1:
                return None
        return (names, 0) if wanted.is_header(names) else None
    for number, record in enumerate(records):
        if wanted.is_header(record) if wanted.required else _is_header_like(record, width):
            return record, number + 1
    return None


def _heads_table(records: list[Record], names: list[str], skip: int) -> bool:
    """Whether a header in a text file is more than a line that happens to hold a column's name."""
    if not skip:  # data.column_names
        return True
    widths = [len(record) for record in records[skip:] if any(record)]
    if len(names) == 1:
        return not any(map(any, records[: skip - 1]))
    return len(widths) < 2 * widths.count(len(names))


def _is_header_like(record: Record, width: int) -> bool:
    """Where no name is known. The commas of `1,5;2,5` must not make it three columns."""
    return _is_full(record, width) and not any(";" in cell or "\t" in cell for cell in record)


def _is_full(record: Record, width: int) -> bool:
    return len(record) == width and 2 * sum(map(bool, record)) > width


def no_header(
    place: str, records: list[Record], request: Request, settings: ReadingSettings
) -> UserError:
    records = [record for record in records if any(map(str.strip, record))]
    if not records:
        return UserError(f"{place} is empty.")
    width, names = _usual_width(records)[0], settings.column_names
    if names and len(names) != width:
        return UserError(f"data.column_names has {len(names)} names; {place} has {width} columns.")
    first = next((row for row in records if _is_full(row, width)), records[0])
    return request.missing_column(place, names or first)


def _size(record: Record) -> int:
    return len("".join(record)) + CELL_BYTES * len(record)


def tables(names: list[str], records: Iterable[Record], request: Request) -> Iterator[pa.Table]:
    """Blank rows and rules are no rows. Rows of the wrong width are kept, with a reason."""
    width = len(names)
    named = max(place for place, name in enumerate(names) if name.strip()) + 1
    rows = (row for row in records if len(row) == width == 1 or not all(map(RULE.fullmatch, row)))
    for batch in in_batches(rows, request.batch_rows, _size):
        reasons: list[str | None] = [None] * len(batch)
        trailing = width > named and 2 * sum(any(row[named:]) for row in batch) < len(batch)
        for number, row in enumerate(batch):
            if len(row) != width or width > named:
                # An unnamed last column is either in use, or the header's trailing separator.
                spills = any(map(str.strip, row[named if trailing else width :]))
                if len(row) < named or spills:
                    reasons[number] = f"wrong number of cells: {len(row)} for {named} columns"
                batch[number] = (row + [""] * width)[:width]
            elif row == names:
                reasons[number] = "repeats the header"
        last = batch[-1]
        if request.features and column_key(last[0]).rstrip(":") in ("total", "grand_total", "sum"):
            reasons[-1] = "a row of totals"
        columns = [pa.array(column, pa.string()) for column in zip(*batch, strict=True)]
        yield pa.table([*columns, pa.array(reasons, pa.string())], [*names, REASON])
