"""Writes tables as CSV, JSON Lines or Parquet, batch by batch. A file appears only when whole."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from .errors import UserError
from .files import replacing
from .sources.cells import PLAIN

FORMATS = (".csv", ".jsonl", ".parquet")


def check_format(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"The name of {path} must end in one of {', '.join(FORMATS)}.")


def write_table(path: Path, tables: Iterable[pa.Table]) -> int:
    """Writes batches that share one schema, and returns the number of rows."""
    check_format(path)
    suffix = path.suffix.lower()
    count = 0
    tables = iter(map(_for_spreadsheets, tables) if suffix == ".csv" else tables)
    first = next(tables)
    with replacing(path) as file:
        if suffix == ".jsonl":
            for table in itertools.chain([first], tables):
                count += len(table)
                for row in table.to_pylist():
                    file.write(json.dumps(row, ensure_ascii=False, default=str).encode() + b"\n")
        else:
            kind = pyarrow.csv.CSVWriter if suffix == ".csv" else pq.ParquetWriter
            with kind(file, first.schema) as writer:
                for table in itertools.chain([first], tables):
                    count += len(table)
                    writer.write_table(table)
    return count


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    """Turns lists into JSON, and escapes text that a spreadsheet would run as a formula."""
    columns = []
    for column in table.columns:
        if pa.types.is_nested(column.type):
            values = column.to_pylist()
            texts = [v if v is None else json.dumps(v, ensure_ascii=False) for v in values]
            column = pa.array(texts, pa.string())
        columns.append(_escape_formulas(column) if column.type == pa.string() else column)
    return pa.table(columns, _escape_formulas(pa.array(table.column_names)).to_pylist())


def _escape_formulas(column: pa.Array) -> pa.Array:
    """Puts a quote before each cell that looks like a formula and is not a number."""
    formula = pc.match_substring_regex(column, r"^(\s*[=+@-]|[\t\r])")
    risky = pc.and_not(formula, pc.match_substring_regex(column, PLAIN))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)
