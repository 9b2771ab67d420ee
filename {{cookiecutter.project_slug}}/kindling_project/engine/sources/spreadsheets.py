"""Reads Excel and LibreOffice files. Only the sheet with the wanted columns is read whole."""

import datetime
import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from ..errors import UserError, listing
from ..settings import ReadingSettings
from . import grids
from .base import Request
from .decoding import check_expansion
from .grids import HEADER_WITHIN, Record

#: The start of a row in a sheet's XML, with its namespace prefix and its number.
ROW_TAG = re.compile(rb"<(\w+:|)row\b(?:[^>]*?\br=.(\d+))?")
#: The members of an .xlsx file that calamine needs in addition to the sheets.
SHARED_PARTS = re.compile(r"(?i)(workbook|sharedStrings|styles|Types\])\.xml$|\.rels$")
HEAD_BYTES = 1 << 22


def read_spreadsheet(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """Reads the sheet that `data.sheet` names, or else the only one that has the wanted columns."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as zipped:
                check_expansion(path, sum(entry.file_size for entry in zipped.infolist()))
        book = CalamineWorkbook.from_path(path)
        records = _records(book, _choose_sheet(path, book, request, settings))
        head = list(itertools.islice(records, HEADER_WITHIN))
    except (CalamineError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is not a readable spreadsheet ({error}). Save it again."
        ) from error
    headers = grids.headers({"": head}, request, settings, str(path))
    if not headers:
        raise grids.no_header(str(path), head, request, settings)
    names, skip = headers[""]
    yield from grids.tables(names, itertools.chain(head[skip:], records), request)


def _choose_sheet(
    path: Path, book: CalamineWorkbook, request: Request, settings: ReadingSettings
) -> str:
    fitting = [name for name in book.sheet_names if settings.sheet in (None, name)]
    if len(fitting) > 1:
        short = _first_rows_only(path) if path.suffix.lower() in (".xlsx", ".xlsm") else book
        heads = {n: list(itertools.islice(_records(short, n), HEADER_WITHIN)) for n in fitting}
        fitting = list(grids.headers(heads, request, settings, str(path)))
        if not fitting:
            raise grids.no_header(str(path), max(heads.values(), key=len), request, settings)
    if len(fitting) != 1:
        choices = listing(fitting or book.sheet_names)
        raise UserError(f"Choose a sheet of {path} with data.sheet=NAME: {choices}.")
    return fitting[0]


def _first_rows_only(path: Path) -> CalamineWorkbook:
    """Returns a copy of the workbook whose sheets are truncated to their first rows.

    Calamine loads a whole sheet as one dense grid, which is too costly for finding its header.
    """
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        for name in source.namelist():
            if SHARED_PARTS.search(name):
                target.writestr(name, source.read(name))
            elif "sheets/" in name.lower() and name.endswith(".xml"):
                with source.open(name) as sheet:
                    target.writestr(name, _cut_sheet(sheet.read(HEAD_BYTES)))
    copy.seek(0)
    return CalamineWorkbook.from_filelike(copy)


def _cut_sheet(xml: bytes) -> bytes:
    """Truncates a sheet's XML to the rows that may hold its header.

    `xml` may be only the start of the sheet. Its last row is then incomplete, and is dropped.
    """
    rows = list(ROW_TAG.finditer(xml))
    first_cell = re.search(rb"<(\w+:)?(v|is)>", xml)
    if first_cell:  # The rows above the first value hold only formatting, and do not count.
        first_filled = sum(row.start() < first_cell.start() for row in rows) - 1
        rows = rows[max(0, first_filled) :]
    numbers = [int(row[2] or count) for count, row in enumerate(rows)]
    late = [row for row, n in zip(rows, numbers, strict=True) if n >= numbers[0] + HEADER_WITHIN]
    if not late and len(xml) == HEAD_BYTES:
        late = rows[-1:]
    if not late:
        return xml
    namespace = late[0][1]
    return xml[: late[0].start()] + b"</%bsheetData></%bworksheet>" % (namespace, namespace)


def _records(book: CalamineWorkbook, name: str) -> Iterator[Record]:
    """Returns a sheet's rows as text, starting at the first row that is not empty."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    rows = sheet.iter_rows() if sheet.height else ()
    records = (list(map(_cell_text, row)) for row in rows)
    return itertools.dropwhile(lambda record: not any(record), records)


def _cell_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)
