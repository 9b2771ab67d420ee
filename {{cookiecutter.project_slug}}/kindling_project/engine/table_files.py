"""Writes tables as CSV, JSON Lines or Parquet, a batch at a time and whole or not at all."""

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
    """Returns the number of rows. The batches must share one schema."""
    check_format(path)
    suffix, count = path.suffix.lower(), 0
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
    """Lists become JSON. Text that a spreadsheet would run as a formula gets a leading quote."""
    columns = []
    for column in table.columns:
        if pa.types.is_nested(column.type):
            values = column.to_pylist()
            texts = [v if v is None else json.dumps(v, ensure_ascii=False) for v in values]
            column = pa.array(texts, pa.string())
        columns.append(_as_text(column) if column.type == pa.string() else column)
    return pa.table(columns, _as_text(pa.array(table.column_names)).to_pylist())


def _as_text(column: pa.Array) -> pa.Array:
    formula = pc.match_substring_regex(column, r"^(\s*[=+@-]|[\t\r])")
    risky = pc.and_not(formula, pc.match_substring_regex(column, PLAIN))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)
