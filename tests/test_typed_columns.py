"""A source's numbers and dates keep their types, and give what the same table gives as text."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from reading import prepared

from tests.harness import prepare


def typed_table(seed, rows=80):
    random = np.random.default_rng(seed)
    gaps = random.random(rows) < 0.1
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(n) for n in range(rows)]
    seconds = 1_700_000_000 + random.integers(0, 10**7, rows)
    return pa.table(
        {
            "count": pa.array(random.integers(-(10**12), 10**12, rows), mask=gaps),
            "double": np.where(gaps[::-1], np.nan, random.normal(0, 1e3, rows)),
            "single": random.normal(size=rows).astype(np.float32),
            "day": days,
            "stamp": pa.array(seconds, pa.timestamp("s", "Europe/Paris")),
            "label": random.integers(0, 3, rows),
        }
    )


def assert_same_examples(first, second):
    assert first.report["labels"] == second.report["labels"]
    for name in ("numbers", "codes"):
        ours, theirs = (data.examples.column(name).to_pylist() for data in (first, second))
        np.testing.assert_array_equal(ours, theirs)
    assert first.stats["edges"] == second.stats["edges"]


@pytest.mark.parametrize("seed", range(3))
def test_parquet_keeps_its_types_and_gives_what_csv_gives(tmp_path, seed):
    table = typed_table(seed)
    pq.write_table(table, tmp_path / "d.parquet")
    pyarrow.csv.write_csv(table, tmp_path / "d.csv")
    typed = prepared("table", tmp_path / "d.parquet")
    assert typed.source["feature:count"].type == pa.int64()
    assert typed.source["feature:day"].type == pa.date32()
    assert typed.source["label"].type == pa.string()
    assert_same_examples(typed, prepared("table", tmp_path / "d.csv"))


def test_files_with_different_types_are_read_as_one_table(tmp_path):
    table = typed_table(0)
    pq.write_table(table, tmp_path / "whole.parquet")
    pq.write_table(table[:30], tmp_path / "a.parquet")
    pyarrow.csv.write_csv(table[30:60], tmp_path / "b.csv")
    pq.write_table(table[60:], tmp_path / "c.parquet")
    paths = [str(tmp_path / name) for name in ("a.parquet", "b.csv", "c.parquet")]
    assert_same_examples(
        prepared("table", paths, tmp_path), prepared("table", tmp_path / "whole.parquet")
    )


@pytest.mark.parametrize("time", ["day", "number", "compact"])
def test_a_series_in_parquet_is_the_series_in_csv(tmp_path, time):
    days = typed_table(0)["day"]
    compact = [int(f"{day:%Y%m%d}") for day in days.to_pylist()]
    times = {"day": days, "number": np.arange(80) / 2, "compact": compact}[time]
    table = pa.table({"time": times, "label": np.sin(np.arange(80))})
    pq.write_table(table, tmp_path / "d.parquet")
    pyarrow.csv.write_csv(table, tmp_path / "d.csv")
    typed, text = (
        prepare(tmp_path, "forecasting", f"data.path='{tmp_path / name}'", "preprocessor.horizon=2")
        for name in ("d.parquet", "d.csv")
    )
    assert typed.report["fingerprint"] == text.report["fingerprint"]
    assert typed.stats["scales"] == text.stats["scales"]
    assert typed.examples.column("time").equals(text.examples.column("time"))
