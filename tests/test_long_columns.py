"""A column's spelling is that of all its rows, wherever the telling ones stand."""

import datetime
import random

import openpyxl
import pyarrow as pa
import pytest
from reading import cells, prepared, source

from kindling_project.engine.errors import UserError
from kindling_project.engine.sources import base, decoding, spreadsheets
from kindling_project.engine.sources.standard import read_rows
from kindling_project.engine.table_files import write_table
from tests.harness import write_csv

HEAD = 17_000  # more than one batch, and more distinct values than a sample's first


def table(folder, values, name="d.csv"):
    rows = [(value, "ab"[number % 2]) for number, value in enumerate(values)]
    return write_csv(folder / name, [("x", "label"), *rows], delimiter=";")


def column(path, folder=None, **data):
    return [value for (value,) in cells(prepared("table", path, folder, **data), "feature:x")]


def thousands(count):
    return [f"{1 + n // 1000}.{n % 1000:03}" for n in range(count)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("telling", "first"), [("7,5", 1000), ("7.5", 1), ("1.234.567", 1000)])
def test_one_cell_anywhere_settles_the_decimal_mark(tmp_path, telling, first, seed):
    values = [*thousands(HEAD), "987"]
    values.insert(random.Random(seed).choice([2500, 9000, HEAD]), telling)
    assert float(column(table(tmp_path, values))[0]) == first


def test_a_late_mark_that_nothing_settles_is_asked_about(tmp_path):
    path = table(tmp_path, [*(n % 999 for n in range(HEAD)), "2.119"])
    with pytest.raises(UserError, match=r"data\.decimal"):
        column(path)
    assert column(path, decimal="comma")[-1] == "2119"


def test_a_later_file_can_object_to_how_an_earlier_one_was_read(tmp_path):
    files = [table(tmp_path, thousands(9), "a.csv"), table(tmp_path, ["1,5", "2,5"], "b.csv")]
    with pytest.raises(UserError, match=r"a\.csv holds '1\.000'"):
        column(list(map(str, files)), tmp_path)


def test_a_column_that_is_empty_at_first_is_read_as_the_rest_of_it(tmp_path):
    assert column(table(tmp_path, [""] * HEAD + ["1,5", "2,5"]))[-1] == "2.5"


def seconds(pattern, day, count):
    start = datetime.datetime(2024, 2, day)
    return [(start + datetime.timedelta(seconds=n)).strftime(pattern) for n in range(count)]


@pytest.mark.parametrize("pattern", ["%d/%m/%Y %H:%M:%S", "%m/%d/%Y %H:%M:%S"])
def test_a_late_date_settles_the_order(tmp_path, pattern):
    path = table(tmp_path, seconds(pattern, 1, HEAD) + seconds(pattern, 13, 5))
    assert column(path)[0].startswith("2024-02-01")


def test_dates_in_both_orders_are_refused(tmp_path):
    values = seconds("%d/%m/%Y %H:%M:%S", 13, HEAD) + seconds("%m/%d/%Y %H:%M:%S", 14, 5)
    with pytest.raises(UserError, match="one order"):
        column(table(tmp_path, values))


def test_a_stream_stops_when_it_contradicts_its_head(tmp_path):
    data = source("table", table(tmp_path, [*thousands(HEAD), "7,5"]), tmp_path)
    with pytest.raises(UserError, match=r"data\.decimal"):
        list(read_rows(data.parts, data.request, data.settings, as_stream=True))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_batch_of_wide_or_long_rows_is_short(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(base, "BATCH_BYTES", 20_000)
    rows = pa.table({"text": [f"{n} " * 400 for n in range(100)], "label": ["a"] * 100})
    write_table(tmp_path / f"d{suffix}", [rows])
    [part] = source("text", tmp_path / f"d{suffix}", tmp_path).parts
    lengths = [len(batch) for batch in part.read()]
    assert sum(lengths) == 100
    assert max(lengths) <= 25


@pytest.mark.parametrize("name", ["d.csv.gz", "d.jsonl.bz2", "d.csv.zst"])
@pytest.mark.parametrize("measured_first", [0, 1 << 24])
def test_a_compressed_table_has_the_archives_limit(tmp_path, monkeypatch, name, measured_first):
    monkeypatch.setattr(decoding, "LEAST_ROOM", 10**6)
    monkeypatch.setattr(decoding, "MEASURED_FIRST", measured_first)
    line = b"aaaa,b\n" if "csv" in name else b'{"text": "aaaa", "label": "b"}\n'
    with pa.output_stream(str(tmp_path / name)) as file:
        file.write(b"text,label\n" * ("csv" in name) + line * 300_000)
    with pytest.raises(UserError, match="past the limit of 200 times"):
        prepared("text", tmp_path / name)


def test_only_the_head_of_an_unused_sheet_is_loaded(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["Z1048576"] = "notes", "a stray cell"
    sheet = book.create_sheet("rows")
    for number, row in enumerate([("text", "label"), *((f"t{n}", n % 2) for n in range(80))]):
        sheet.cell(70 + number, 3, row[0]), sheet.cell(70 + number, 4, row[1])
    book.create_sheet("empty")
    book.save(tmp_path / "d.xlsx")
    heights, records = [], spreadsheets._records

    def measured(book, name):
        heights.append(book.get_sheet_by_name(name, load_merged_cells=False).height)
        return records(book, name)

    monkeypatch.setattr(spreadsheets, "_records", measured)
    assert cells(prepared("text", tmp_path / "d.xlsx"), "text") == [(f"t{n}",) for n in range(80)]
    assert heights == [1, 50, 0, 81]
