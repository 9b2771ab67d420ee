"""Labels, lists and records are read as their makers meant them, however they were saved."""

import json

import numpy as np
import pandas as pd
import pytest
from reading import cells, module, prepared, shown, write_lines

from kindling_project.engine import UserError
from kindling_project.engine.reports.first_rows import first_rows
from kindling_project.engine.sources import spelling as numbers
from kindling_project.engine.sources.literals import parse_literal
from tests.harness import read_json, start, write_csv

NAMES = ["red", "it's", 'a "b" c', "a, b", "naïve"]
SPELLINGS = {
    "JSON": json.dumps,
    "Python": str,
    "tuple": lambda items: str(tuple(items)) if items else "[]",
    "NumPy": lambda items: np.array2string(np.array(items), max_line_width=12),
    "NumPy's repr": lambda items: repr(np.array(items, object)),
    "NumPy's scalars": lambda items: str(list(np.array(items))),
}


def random_labels(seed):
    flags = np.random.default_rng(seed).random((10, len(NAMES))) < 0.5
    flags[0], flags[1] = True, False
    return flags, [sorted(np.array(NAMES)[row].tolist()) for row in flags]


def labels_of(path, **data):
    return [sorted(row["label"]) for row in first_rows(prepared("text", path, **data))[0]]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("seed", range(3))
def test_lists_of_labels_and_multi_hot_vectors_come_back(tmp_path, spelling, seed):
    flags, expected = random_labels(seed)
    spell = SPELLINGS[spelling]
    rows = [(f"row {n}", spell(labels)) for n, labels in enumerate(expected)]
    assert labels_of(write_csv(tmp_path / "lists.csv", [("text", "label"), *rows])) == expected
    if spelling != "tuple":
        vectors = flags.astype([int, float, bool][seed]).tolist()
        rows = [(f"row {n}", spell(vector)) for n, vector in enumerate(vectors)]
        path = write_csv(tmp_path / "vectors.csv", [("text", "label"), *rows])
        assert labels_of(path, label_names=NAMES) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_column_for_each_label_comes_back_and_is_no_feature(tmp_path, seed):
    flags, expected = random_labels(seed)
    frame = pd.DataFrame(flags.astype([int, float, bool][seed]), columns=NAMES)
    frame.assign(text=[f"row {n}" for n in range(10)]).to_csv(tmp_path / "flags.csv", index=False)
    assert labels_of(tmp_path / "flags.csv", columns={"label": NAMES}) == expected
    table = prepared("table", tmp_path / "flags.csv", columns={"label": NAMES})
    assert table.stats["inputs"] == ["feature:text"]


@pytest.mark.parametrize("text", ["[Intro] la la]", "(see 1)", "{name}", "[0 1 ... 1 0]", "(1, 2]"])
def test_text_that_only_looks_like_a_list_is_none(text):
    assert parse_literal(text) is None


@pytest.mark.parametrize(
    ("labels", "kind", "names"),
    [
        (["['red']", "['blue']"], "multi_label", ["blue", "red"]),
        (["red", "blue", "red#blue"], "multi_label", ["blue", "red"]),
        (["C", "C#", "F", "F#"], "classes", ["C", "F", "C#", "F#"]),
        (["a", "b", "?"], "classes", ["a", "b"]),
        ([",", "!", "?"], "classes", ["!", ",", "?"]),
        (["(0, 10]", "(10, 20]"], "classes", ["(0, 10]", "(10, 20]"]),
    ],
)
def test_a_label_column_gives_its_classes(tmp_path, labels, kind, names):
    rows = [(f"row {n}", labels[n % len(labels)]) for n in range(24)]
    target = prepared(
        "text", write_csv(tmp_path / "a.csv", [("text", "label"), *rows])
    ).encoder.target
    assert (target.kind, target.names) == (kind, names)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["train", "test", "valid"], "named like splits"),
        (["{'name': 'a'}", "{'name': 'b'}"], "brackets or quotes"),
        (["[all, a]", "[all, b]"], "Every row has the label 'all'"),
    ],
)
def test_nonsense_stops_a_new_run_unless_it_is_allowed(tmp_path, labels, message):
    rows = [(f"row {n}", labels[n % len(labels)]) for n in range(24)]
    path = write_csv(tmp_path / "a.csv", [("text", "label"), *rows])
    with pytest.raises(UserError, match=message):
        prepared("text", path)
    assert len(prepared("text", path, sanity_checks=False).rows("train")) == 24


@pytest.mark.parametrize(("labels", "hint"), [([-1, 0, 1, 2], "-1"), (range(30), "data.target")])
def test_doubtful_numbers_get_a_hint(tmp_path, labels, hint):
    rows = [(f"row {n}", label) for n, label in enumerate(labels)]
    data = prepared("text", write_csv(tmp_path / "a.csv", [("text", "label"), *rows]))
    assert hint in data.report["warnings"][0]


RECORDS = [
    {"data": {"Text": f"row {n}"}, "votes": [{"label": "ab"[n % 2]}], "size": {"w": n, "h": 0.5}}
    for n in range(6)
]
SAVERS = {
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "columns.json": lambda frame, path: frame.to_json(path),
    "index.json": lambda frame, path: frame.to_json(path, orient="index"),
    "split.json": lambda frame, path: frame.to_json(path, orient="split"),
    "table.json": lambda frame, path: frame.to_json(path, orient="table", index=False),
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_dotted_names_and_features_reach_into_records(tmp_path, name):
    frame = pd.DataFrame(RECORDS).assign(vector=[[n, 1.5] for n in range(6)])
    SAVERS[name](frame, tmp_path / name)
    columns = {"text": "data.text", "label": "votes.0.label"}
    data = module("text", tmp_path / name, tmp_path, columns=columns)
    assert cells(data.prepared, "text", "label") == [(f"row {n}", "ab"[n % 2]) for n in range(6)]
    assert data.unused_columns == ["size", "vector"]
    options = ("data.columns.label=votes.0.label", "data.columns.ignore=[data,votes]")
    features = shown("tabular", tmp_path / name, *options)[3]["features"]
    assert features == {"size.h": 0.5, "size.w": 3, "vector.0": 3, "vector.1": 1.5}


def test_the_record_that_holds_the_label_is_no_feature(tmp_path):
    rows = [{"x": n, "meta": {"label": "ab"[n % 2]}} for n in range(6)]
    path = write_lines(tmp_path / "a.jsonl", rows)
    assert prepared("table", path, columns={"label": "meta.label"}).stats["inputs"] == ["feature:x"]


def test_a_key_that_only_later_records_have_is_a_feature(tmp_path):
    (folder := tmp_path / "rows").mkdir()
    write_lines(folder / "0.jsonl", [{"a": n, "label": "xy"[n % 2]} for n in range(4)])
    write_lines(folder / "1.jsonl", [{"b": n, "label": "xy"[n % 2]} for n in range(4)])
    examples = shown("tabular", folder)
    assert [examples[row]["features"] for row in (1, 5)] == [
        {"a": 1, "b": None},
        {"a": None, "b": 1},
    ]


def test_the_separator_is_the_one_that_fits_all_rows(tmp_path):
    path, names = tmp_path / "a.data", ["label", "text"]
    path.write_text("ham\tHello, you\n" + "spam\tBuy\nham\tHi\n" * 3)
    assert cells(prepared("text", path, column_names=names), "text")[0] == ("Hello, you",)
    path.write_text("a;1,5\nb;2,5\n")
    with pytest.raises(UserError, match=r"data\.separator"):
        prepared("text", path, column_names=names)
    assert cells(prepared("text", path, column_names=names, separator=";"), "text")[0] == ("1,5",)
    path.write_text("a^x, y\nb^z\n")
    assert cells(prepared("text", path, column_names=names, separator="^"), "text")[0] == ("x, y",)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("satış yardım", "cp1254"),  # noqa: RUF001
        ("příliš žluťoučký kůň", "cp1250"),
        ("zażółć gęślą", "cp1250"),
        ("la fenêtre est très sale", "cp1252"),
        ("Größe über 5 € — schön", "cp1252"),
        ("mañana está aquí", "cp1252"),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_code_page_never_changes_letters(tmp_path, text, encoding, name):
    frame = pd.DataFrame({"text": [f"{text} {n}" for n in range(4)], "label": list("abab")})
    lines = frame.to_json(orient="records", lines=True, force_ascii=False)
    (tmp_path / name).write_text(frame.to_csv(index=False) if "csv" in name else lines, encoding)
    given = {}
    if encoding != "cp1252":
        with pytest.raises(UserError, match=r"data\.encoding"):
            prepared("text", tmp_path / name)
        given = {"encoding": encoding}
    assert cells(prepared("text", tmp_path / name, **given), "text")[0] == (f"{text} 0",)


def test_a_spreadsheets_day_numbers_are_dates(tmp_path):
    days = pd.date_range("2024-01-01", periods=40)
    spelt = [day.date() if n < 30 else 45292 + n for n, day in enumerate(days)]
    rows = [(day, n, "ab"[n % 2]) for n, day in enumerate(spelt)]
    path = write_csv(tmp_path / "a.csv", [("when", "x", "label"), *rows[::-1]])
    data = prepared("table", path, columns={"time": "when"}, split={"by": "time", "test": 0.25})
    assert data.rows("test").tolist() == list(range(10))
    assert cells(data, "time")[0] == ("2024-02-09T00:00:00",)


def test_the_terminal_and_both_reports_show_the_first_rows(tmp_path):
    rows = [(n, "<b>x", "unread", "ab"[n % 2]) for n in range(20)]
    write_csv(tmp_path / "a.csv", [("size", "kind", "note", "label"), *rows])
    options = ("data.path=a.csv", "data.columns.ignore=note", "debug=one_batch")
    output = start(tmp_path, "tabular", "run", *options).succeeds()
    first = read_json(tmp_path / "run/data_report.json")["examples"][0]
    row = int(first["row"])
    assert first == {
        "row": str(row),
        "features": {"size": row, "kind": "<b>x"},
        "label": "ab"[row % 2],
    }
    assert f"Row {row}: features" in output and "Columns that are not used: 'note'" in output
    page = (tmp_path / "run/data_report.html").read_text("utf-8")
    assert "&lt;b&gt;x" in page and "<b>x" not in page


@pytest.mark.parametrize(("style", "expected"), [("comma", "-1234.5"), ("point", "-1.234,5")])
def test_a_bare_number_is_rewritten_as_one_with_a_currency_is(style, expected):
    assert numbers._plain_numbers(style, ["-1.234,5"]) == [expected]
    generator = np.random.default_rng(0)
    cells = ["".join(generator.choice(list("0123.,-+"), 1 + n % 7)) + "5" for n in range(3000)]
    bare = numbers._plain_numbers(style, cells)
    priced = numbers._plain_numbers(style, [f"{cell} €" for cell in cells])
    assert bare == [cell.removesuffix(" €") for cell in priced]
