"""Tables as people save them give the rows of a clean one, or a message with the cause."""

import csv
import datetime
import gzip
import io
import json
import random

import datasets
import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import cells, module, prepared, source

from kindling_project.engine.errors import UserError
from kindling_project.engine.preparation.export import export_splits
from kindling_project.engine.sources import grids
from kindling_project.engine.sources.standard import read_rows
from tests.harness import Command, read_csv, train, write_csv

ROWS = [
    ("Où est ma carte ? Déjà payée, merci à vous", "NA"),
    ('He said "no"; twice', "None"),
    ("two\nlines", "007"),
    ("2020-01-01", "7"),
]
HEADER = ("text", "label")


def delimited(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


CLEAN = delimited([HEADER, *ROWS])
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
FORMS = {
    "clean.csv": CLEAN.encode(),
    "semicolons.CSV": delimited([HEADER, *ROWS], delimiter=";").encode(),
    "tabs.txt": delimited([HEADER, *ROWS], delimiter="\t", lineterminator="\n").encode(),
    "pipes.dat": delimited([HEADER, *ROWS], delimiter="|", quoting=csv.QUOTE_ALL).encode(),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "windows.csv": CLEAN.encode("cp1252"),
    "old mac.csv": CLEAN.replace("\r\n", "\r").encode(),
    "title [1].csv": f"sep=,\nTickets, as of May\n\n{CLEAN}".encode(),
    "blank.csv": CLEAN.replace("\r\n", "\r\n\r\n,\r\n   \r\n").encode(),
    "trailing.csv": CLEAN.replace("\r\n", ",\r\n").replace("label,", "label").encode(),
    "spaces.csv": delimited([(" TEXT", "Label "), *((a, f" {b} ") for a, b in ROWS)]).encode(),
    "unused.csv": delimited(
        [("x", "x", "", *HEADER), *(("1,234", "01/02/2024", "", *row) for row in ROWS)]
    ).encode(),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)).replace('"7"', "7").encode(),
    "lines.json": "\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"),
    "commas.jsonl": ",\n".join(map(json.dumps, RECORDS)).encode(),
    "array_of_lines.json": ("[\n" + ",\n".join(map(json.dumps, RECORDS)) + "\n]").encode(),
    "array.json": json.dumps(RECORDS, indent=1).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}).encode(),
    "keys.jsonl": "\n".join(map(json.dumps, RECORDS))
    .replace("label", "Label", 1)
    .replace("}", ', "x": {"a": [1]}}', 1)
    .encode(),
}


def check(path, **options):
    data = prepared("text", path, **options)
    assert cells(data, "text", "label") == ROWS
    assert sorted(data.report["labels"]) == ["007", "7", "NA", "None"]
    assert data.report["rows"]["dropped"] == 0


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    check(tmp_path / name)


def test_no_header(tmp_path):
    path = write_csv(tmp_path / "d.csv", ROWS)
    check(path, column_names=list(HEADER))
    with pytest.raises(UserError, match=r"data\.column_names"):
        prepared("text", path)


def test_excel_parquet_and_saved_datasets(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Data")
    for row in [["Tickets"], [], HEADER, *ROWS[:3], (datetime.date(2020, 1, 1), 7)]:
        sheet.append(row)
    book.save(tmp_path / "d.xlsx")
    check(tmp_path / "d.xlsx")
    book.copy_worksheet(sheet)
    book.save(tmp_path / "d.xlsx")
    with pytest.raises(UserError, match=r"data\.sheet"):
        prepared("text", tmp_path / "d.xlsx")
    check(tmp_path / "d.xlsx", sheet="Data")

    encoded = datasets.Dataset.from_list(RECORDS).class_encode_column("label")
    encoded.to_parquet(tmp_path / "d.parquet")
    check(tmp_path / "d.parquet")
    datasets.DatasetDict(train=encoded).save_to_disk(tmp_path / "saved")
    check(tmp_path / "saved")


def test_a_hub_set_keeps_its_splits_and_gets_its_config_and_revision(tmp_path, monkeypatch):
    rows, calls = datasets.Dataset.from_list(RECORDS), []

    def load(*arguments, **options):
        calls.append((arguments, options["revision"]))
        return {"train": rows, "test": rows.select([0]), "unsupervised": rows}

    monkeypatch.setattr(datasets, "load_dataset", load)
    data = module("text", "someone/reviews", tmp_path, hub_config="small", hub_revision="v2")
    assert data.prepared.report["rows"] == {"train": 4, "validation": 0, "test": 1, "dropped": 0}
    assert data.prepared.report["overlap"]["test"] == 1
    assert calls == [(("someone/reviews", "small"), "v2")]
    assert "unsupervised" in data.source.notes[0]


@pytest.mark.parametrize("mark", ["\t", ","])
def test_stray_quotes_swallow_no_row(tmp_path, mark):
    texts = ['"Never closed', "plain", '"Half" quoted', 'ends in one"', "last"]
    texts = texts + ['"opens', 'closes"'] * (mark == "\t")
    (tmp_path / "d.txt").write_text(
        "".join(
            f"{t}{mark}{b}\n" for t, b in zip(["text", *texts], ["label", *"abababa"], strict=False)
        )
    )
    assert [text for (text,) in cells(prepared("text", tmp_path / "d.txt"), "text")] == texts


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_csv_module_writes_is_read_back(seed):
    generator = random.Random(seed)
    rows = [
        [
            "x" + "".join(generator.choices('a ,;"\n\r|é', k=generator.randrange(8)))
            for _ in range(3)
        ]
        for _ in range(30)
    ]
    lines = io.StringIO(delimited(rows, delimiter=",;|"[seed % 3]), newline="")
    assert list(grids._records(lines, ",;|"[seed % 3])) == rows


def test_faulty_rows_are_listed_and_many_stop_the_run(tmp_path):
    good = "".join(f"row {n},{n % 2}\n" for n in range(100))
    (tmp_path / "d.csv").write_text(
        f"text,label\none, comma too many,1\n,1\nno label,\ntext,label\n{good}"
    )
    listed = read_csv(prepared("text", tmp_path / "d.csv").folder / "splits.csv")
    reasons = [
        "wrong number of cells: 3 for 2 columns",
        "missing text",
        "missing label",
        "repeats the header",
        "",
    ]
    assert [row["reason"] for row in listed[:5]] == reasons
    assert [row["row"] for row in listed] == list(map(str, range(104)))
    (tmp_path / "d.csv").write_text("text,label\n" + "a,b,c\n" * 20 + good)
    with pytest.raises(UserError, match=r"20 of 120 train rows.*\n.*row 0 of d\.csv"):
        prepared("text", tmp_path / "d.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"text,label\n", "has no rows"),
        (b"text,label,Label\na,b,c\n", "two columns"),
        (b"text,label\n" + b"x" * 10_000_001, "over the limit"),
    ],
    ids=["empty", "header", "twice", "long"],
)
def test_unusable_files(tmp_path, content, message):
    (tmp_path / "d.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        prepared("text", tmp_path / "d.csv")


def column(tmp_path, values, **options):
    rows = [("x", "label"), *((value, n % 2) for n, value in enumerate(values))]
    data = prepared("table", write_csv(tmp_path / "d.csv", rows, delimiter=";"), **options)
    return [row[0] for row in data.examples.column("numbers").to_pylist()]


@pytest.mark.parametrize(
    "values",
    [
        ["1234.5", "-0.25", "7"],
        ["1234,5", "-0,25", "7"],
        ["1.234,50", "(0,25)", "7,00"],
        ["1,234.5", "\u22120.25", "+7"],
        ["1 234,5 €", "0,25- €", "7 €"],
        ["$1,234.50", "-$0.25", "$7"],
        ["1234.5 kg", "-0.25 kg", "\uff17 kg"],
    ],
)
def test_number_spellings(tmp_path, values):
    assert column(tmp_path, values) == [1234.5, -0.25, 7]


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%y",
        "%Y/%m/%d",
        "%d %b %Y",
        "%B %d, %Y",
        "%m/%d/%Y %H:%M",
    ],
)
def test_date_spellings(tmp_path, pattern):
    days = [19724, 19755, 19850, 19900]
    dates = [datetime.date(1970, 1, 1) + datetime.timedelta(day) for day in days]
    assert column(tmp_path, [date.strftime(pattern) for date in dates]) == days


def test_what_can_be_read_two_ways_is_refused(tmp_path):
    for values in (["1,234", "2,500"], ["1.234", "987"], ["1.200", "2.119", "45"]):
        with pytest.raises(UserError, match=r"data\.decimal"):
            column(tmp_path, values)
    assert column(tmp_path, ["1,234", "2,500"], decimal="point") == [1234, 2500]
    with pytest.raises(UserError, match=r"data\.day_first"):
        column(tmp_path, ["01/02/1970", "01/03/1970"])
    assert column(tmp_path, ["01/02/1970", "01/03/1970"], day_first=True) == [31, 59]
    assert column(tmp_path, ["01/02/1970", "01/03/1970"], day_first=False) == [1, 2]


@pytest.mark.parametrize(
    ("labels", "kind", "names"),
    [
        (["Scratch", "scratch", "scratch", "<=50K.", "<=50K"], "classes", ["<=50K", "scratch"]),
        (["a", "A", "1.0", "1"], "classes", ["1", "A", "a"]),
        (["0", "10", "2", "1"], "classes", ["0", "1", "2", "10"]),
        (list(map(str, range(77))), "classes", list(map(str, range(77)))),
        (["Korea, Republic of", "Chad", "Peru"], "classes", ["Chad", "Korea, Republic of", "Peru"]),
        (["1", "2", "3", "1,2,3", "1,3"], "multi_label", ["1", "2", "3"]),
        (["['a', 'b']", "['a']", "[]"], "multi_label", ["a", "b"]),
        (["0,5", "1,75", "12,25"], "regression", []),
        (list(map(str, range(18, 90))), "regression", []),
    ],
)
def test_the_kind_of_target(tmp_path, labels, kind, names):
    path = write_csv(tmp_path / "d.csv", [HEADER, *enumerate(labels)])
    report = prepared("text", path).report
    assert (report["target"], report["labels"], report["rows"]["train"]) == (
        kind,
        names,
        len(labels),
    )
    assert ("Scratch" in labels) == any(
        "'Scratch', 'scratch'" in text for text in report["warnings"]
    )


def test_label_lists_and_names_for_indices(tmp_path):
    pq.write_table(
        pa.table({"text": list("xyz"), "label": [[0, 2], [], [1]]}), tmp_path / "d.parquet"
    )
    (tmp_path / "names.txt").write_text("joy\nanger\nfear\n")
    data = prepared("text", tmp_path / "d.parquet", label_names=str(tmp_path / "names.txt"))
    assert data.report["labels"] == ["joy", "anger", "fear"]
    assert data.examples.column("label").to_pylist() == [[0, 2], [], [1]]


def test_files_name_the_splits_and_share_label_indices(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for name, labels in {
        "train.csv": "abc",
        "dev.csv": "c",
        "my_test.csv": "cb",
        "notes.csv": "a",
    }.items():
        write_csv(folder / name, [HEADER, *((name + label, label) for label in labels)])
    data = module("text", folder, tmp_path)
    assert data.prepared.examples.column("label").to_pylist() == [0, 1, 2, 2, 2, 1]
    assert data.prepared.splits.tolist() == [0, 0, 0, 1, 2, 2]
    assert "notes.csv" in data.source.notes[0]
    assert prepared("text", folder / "[dm]*.csv", tmp_path).report["rows"]["train"] == 3
    write_csv(folder / "my_test.csv", [("text",), ("unlabelled",)])
    assert (
        prepared("text", folder).report["dropped"][0]["reason"]
        == "left out: the test data has no labels"
    )


def test_arrays(tmp_path):
    matrix, labels = np.arange(12, dtype=np.float32).reshape(6, 2) / 8, np.arange(6) % 2
    (tmp_path / "npy").mkdir()
    np.save(tmp_path / "npy/x.npy", matrix)
    np.save(tmp_path / "npy/label.npy", labels)
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.update(x=matrix, label=labels)
    for name in ("npy", "d.h5"):
        assert (
            np.array(prepared("table", tmp_path / name).examples.column("numbers").to_pylist())[
                :, :2
            ].tolist()
            == matrix.tolist()
        )


def shout(row):
    return None if row["body"] == "skip" else {"text": row["body"].upper()}


def test_sources_are_joined_mapped_filtered_and_cut_down(tmp_path):
    first = write_csv(
        tmp_path / "a.csv",
        [("body", "label", "age"), ("hi", "x", 30), ("skip", "x", 30), ("young", "y", 9)],
    )
    second = write_csv(
        tmp_path / "b.csv", [("age", "label", "text"), (18, "y", "as it is"), (40, "x", "more")]
    )
    paths = [{"path": str(first), "map": "test_tables.shout"}, str(second)]
    data = prepared("text", paths, tmp_path, filter="age >= 18 and label != z")
    assert cells(data, "row", "text") == [("0", "HI"), ("3", "as it is"), ("4", "more")]
    assert prepared("text", paths, tmp_path, subset=3).report["rows"]["train"] == 3


def test_duplicates_and_groups_never_straddle_splits(tmp_path):
    rows = [
        (f"text {n % 150}", "ab"[n % 150 % 2] if n else "b", f"Customer {n % 170}")
        for n in range(200)
    ]
    path = write_csv(tmp_path / "d.csv", [(*HEADER, "who"), *rows])
    data = prepared("text", path, columns={"group": "who"}, split={"test": 0.2, "validation": 0.2})
    for name in ("text", "group"):
        values = cells(data, name)
        assert len(set(zip(values, data.splits, strict=True))) == len(set(values))
    assert data.report["conflicting_labels"] == [["0", "150"]]


def test_split_by_time(tmp_path):
    rows = [(n, n % 2, f"{28 - n}/02/2024") for n in range(20)]
    path = write_csv(tmp_path / "d.csv", [(*HEADER, "time"), *rows])
    data = prepared("text", path, split={"by": "time", "test": 0.1, "validation": 0.1})
    assert data.splits.tolist() == [2, 2, 1, 1] + [0] * 16


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_exported_splits_read_back(tmp_path, format):
    rows = [(f"text {n}", "a|b" if n % 3 == 0 else "ab"[n % 2]) for n in range(40)]
    data = prepared("text", write_csv(tmp_path / "d.csv", [HEADER, *rows]), split={"test": 0.2})
    export_splits(data, tmp_path / "out", format)
    again = prepared("text", tmp_path / "out")
    assert again.report["balance"] == data.report["balance"]
    assert set(cells(again, "row", "text")) == set(cells(data, "row", "text"))


def test_text_stays_text_in_csv_and_html(tmp_path):
    rows = [(f"={n}+1", n, ["<script>x</script>", "@b"][n % 2]) for n in range(30)]
    write_csv(tmp_path / "d.csv", [("id", "x", "label"), *rows])
    train(tmp_path, "tabular", "run", "data.path=d.csv", "debug=one_batch")
    assert read_csv(tmp_path / "run/splits.csv")[0]["row"] == "'=0+1"
    assert "&lt;script&gt;x" in (tmp_path / "run/data_report.html").read_text()
    assert not any("<script>x" in page.read_text() for page in tmp_path.glob("run/*.html"))


def test_decimal_commas_in_every_column(tmp_path):
    (tmp_path / "d.csv").write_text("a;b;label\n1,5;2,25;yes\n0,5;3,75;no\n")
    assert cells(prepared("table", tmp_path / "d.csv"), "feature:a", "feature:b") == [
        ("1.5", "2.25"),
        ("0.5", "3.75"),
    ]


def test_letters_that_only_some_numbers_have_are_kept(tmp_path):
    path = write_csv(
        tmp_path / "d.csv", [("x", "label"), ("500", "a"), ("1.5K", "b"), ("12K", "a")]
    )
    assert cells(prepared("table", path), "feature:x") == [("500",), ("1.5K",), ("12K",)]


def test_a_list_of_files_keeps_the_splits_that_they_name(tmp_path):
    paths = [str(write_csv(tmp_path / name, [HEADER, *ROWS])) for name in ("train.csv", "test.csv")]
    assert prepared("text", paths, tmp_path).report["rows"]["test"] == 4


def test_json_objects_and_nan(tmp_path):
    (tmp_path / "d.json").write_text('{"text": ["a", "b", "c"], "label": ["x", "y", NaN]}')
    assert cells(prepared("text", tmp_path / "d.json"), "text", "label") == [("a", "x"), ("b", "y")]
    (tmp_path / "d.json").write_text(json.dumps({"train": RECORDS, "test": RECORDS}))
    with pytest.raises(UserError, match="Give each its own file"):
        prepared("text", tmp_path / "d.json")


def test_one_slip_does_not_change_the_task(tmp_path):
    path = write_csv(tmp_path / "d.csv", [HEADER, *enumerate(["cat", "dog"] * 100 + ["cat;dog"])])
    with pytest.raises(UserError, match="such as 'cat;dog'"):
        prepared("text", path)


def test_a_trailing_separator_hides_no_extra_cell(tmp_path):
    (tmp_path / "d.csv").write_text("text,label,\na,x,\nb,y,\nhello, world,x\n")
    assert prepared("text", tmp_path / "d.csv").report["labels"] == ["x", "y"]


def test_predictions_read_a_small_file_as_training_did(tmp_path):
    rows = [
        (f"{n}.{n:03},5" if n % 2 else f"{n},5", f"{n % 28 + 1}/04/2024", f"12{'AB'[n % 2]}", n % 2)
        for n in range(1, 60)
    ]
    write_csv(tmp_path / "d.csv", [("x", "day", "room", "label"), *rows], delimiter=";")
    train(
        tmp_path,
        "tabular",
        "run",
        "data.path=d.csv",
        "data.sampler=balanced",
        "data.split.folds=3",
        "debug=one_batch",
    )
    write_csv(
        tmp_path / "a.csv", [("x", "day", "room"), ("1.234", "03/04/2024", "12A")], delimiter=";"
    )
    write_csv(
        tmp_path / "b.csv", [("x", "day", "room"), ("1234", "2024-04-03", "12A"), ("1", "", "12B")]
    )
    for name in "ab":
        Command(
            tmp_path, "predict", "run_dir=run", f"input={name}.csv", f"output={name}.out.csv"
        ).succeeds()
    small, plain = (float(read_csv(tmp_path / f"{name}.out.csv")[0]["score"]) for name in "ab")
    assert small == pytest.approx(plain, abs=1e-6)


@pytest.mark.parametrize(
    "text", ["\u2212731.62", "¯\\_(ツ)_/¯ ™©", "Ã©", "Где моя карта?", "\x1b[32m±±±"]
)
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path, text):
    path = write_csv(tmp_path / "d.csv", [HEADER, (text, "a"), ("plain", "b")])
    assert cells(prepared("text", path), "text")[0] == (text,)


def test_another_alphabet_is_refused_until_its_encoding_is_named(tmp_path):
    rows = [("Где моя карта?", "да"), ("Я забыл пароль", "нет")]
    (tmp_path / "d.csv").write_bytes(delimited([HEADER, *rows]).encode("cp1251"))
    with pytest.raises(UserError, match=r"data\.encoding"):
        prepared("text", tmp_path / "d.csv")
    assert cells(prepared("text", tmp_path / "d.csv", encoding="cp1251"), "text", "label") == rows


def corrected(tmp_path, rows, line, **data):
    path = write_csv(tmp_path / "d.csv", [("id", "text", "label"), *rows])
    fixes = write_csv(tmp_path / "f.csv", [("row", "text", "label", "corrected"), line])
    found = prepared("text", path, corrections=str(fixes), **data)
    indices = np.ravel(found.examples.column("label")[0].as_py())
    return found.encoder.target, [found.encoder.target.names[index] for index in indices]


@pytest.mark.parametrize(
    ("labels", "typed", "expected"),
    [
        (["['a']", "['a', 'b']", "['c']"], "b, c", ["b", "c"]),
        (["a", "a;b", "b", "c"], "c|b", ["b", "c"]),
        (["008", "007", "009"], "7", ["007"]),
        (["Peru", "Korea, Republic of"], "korea, republic of", ["Korea, Republic of"]),
    ],
)
def test_a_correction_keeps_the_form_of_the_labels(tmp_path, labels, typed, expected):
    rows = [(n, f"text {n}", label) for n, label in enumerate(labels * 2)]
    target, found = corrected(tmp_path, rows, (*rows[0], typed))
    assert found == expected
    assert len(target.names) == min(3, len(labels))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (("a", "one", "1", "11"), "is no label"),
        (("a", "other", "1", "2"), "no such rows"),
        (("b", "two", "2", "1"), "2 such rows"),
    ],
)
def test_a_correction_that_does_not_fit_is_refused(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        corrected(tmp_path, [("a", "one", 1), ("b", "two", 2), ("b", "two", 2)], line)


def test_paired_recordings_keep_a_column_that_both_have(tmp_path):
    header = ("time", "value", "label")
    first = write_csv(tmp_path / "a.csv", [header, (1, 10, "x"), (2, 20, "y")])
    second = write_csv(tmp_path / "b.csv", [header, (2.1, 7, "y"), (0.9, 5, "x")])
    pair = {"path": str(second), "time": None, "tolerance": 0.5}
    data = prepared("table", first, pair=pair)
    assert cells(data, "feature:value", "feature:value_2") == [("10", "5"), ("20", "7")]
    assert "feature:label_2" not in data.source.column_names


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["1.250", "2.500", "3.750", "4.125", "987,50"], [1250, 2500, 3750, 4125, 987.5]),
        (["1,250", "2,500", "3,750", "4,125", "987.50"], [1250, 2500, 3750, 4125, 987.5]),
        (["1,250", "2,500", "3,750", "4,125", "0,5"], [1.25, 2.5, 3.75, 4.125, 0.5]),
    ],
)
def test_one_label_settles_the_decimal_mark_of_those_encoded_before_it(tmp_path, labels, expected):
    path = write_csv(tmp_path / "d.csv", [HEADER, *enumerate(labels)])
    data = prepared("text", path, target="regression")
    assert data.examples.column("label").to_pylist() == expected


def test_the_other_columns_settle_the_decimal_mark_of_the_label(tmp_path):
    rows = [("weight", "label"), *((f"{n},5", f"{n}.250") for n in range(1, 5))]
    data = prepared(
        "table", write_csv(tmp_path / "d.csv", rows, delimiter=";"), target="regression"
    )
    assert data.examples.column("label").to_pylist() == [1250, 2250, 3250, 4250]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_of_label_names_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "names.txt").write_text("Café au lait\r\nThé vert\r\n", encoding)
    path = write_csv(tmp_path / "d.csv", [HEADER, ("a", 0), ("b", 1)])
    data = prepared("text", path, label_names=str(tmp_path / "names.txt"))
    assert data.report["labels"] == ["Café au lait", "Thé vert"]


def test_spellings_of_a_category_or_a_group_are_one(tmp_path):
    def spellings(n):
        name = f"Café {n}"
        return [name, name.upper() + ".", f"Cafe\u0301\u00a0 {n}", f"\uff23afé {n}"]

    rows = [
        (own, own, f"{n}{k}", "ab"[k % 2]) for n in range(20) for k, own in enumerate(spellings(n))
    ]
    path = write_csv(tmp_path / "d.csv", [("shop", "owner", "size", "label"), *rows])
    data = prepared("table", path, columns={"group": "owner"}, split={"test": 0.3})
    assert data.stats["categories"] == {"feature:shop": sorted(f"café {n}" for n in range(20))}
    splits = data.splits.reshape(20, 4)
    assert (splits == splits[:, :1]).all()
    assert (splits[:, 0] == 2).sum() == 6


def to_predict(path, folder):
    data = source("text", path, folder, stats={"inputs": ["text"], "dialect": {}})
    return pa.concat_tables(read_rows(data.parts, data.request, data.settings))


@pytest.mark.parametrize("line", ["text", "Text;", "please call, text, or email me"])
@pytest.mark.parametrize("place", [1, 3])
def test_a_line_that_holds_the_columns_name_is_no_header(tmp_path, line, place):
    lines = ["first one", "second, and last", "third"]
    lines.insert(place, line)
    (tmp_path / "new.txt").write_text("\n".join(lines))
    assert to_predict(tmp_path / "new.txt", tmp_path)["text"].to_pylist() == lines


@pytest.mark.parametrize("content", ["text\na\nb", "Export\n\nid\ttext\n1\ta\n2\tb"])
def test_a_text_file_may_still_have_a_header(tmp_path, content):
    (tmp_path / "new.txt").write_text(content)
    assert to_predict(tmp_path / "new.txt", tmp_path)["text"].to_pylist() == ["a", "b"]


def test_other_files_in_a_folder_do_not_hide_its_tables(tmp_path):
    for name in ("2023", "2024", "docs"):
        (tmp_path / "data" / name).mkdir(parents=True)
    (tmp_path / "data/docs/LICENSE.txt").write_text("Free to use")
    (tmp_path / "data/state.json").write_text('{"done": true}')
    for year in ("2023", "2024"):
        write_csv(tmp_path / f"data/{year}/all.csv", [HEADER, (f"in {year}", "a")])
    rows = to_predict(tmp_path / "data", tmp_path)
    assert rows["text"].to_pylist() == ["in 2023", "in 2024"]
    assert rows["file"].to_pylist() == ["2023/all.csv", "2024/all.csv"]


def test_a_role_is_not_taken_for_another_whose_name_it_starts_with(tmp_path):
    rows = [("1,5", "x"), ("2,5", "y"), ("3,5", "")]
    path = write_csv(tmp_path / "d.csv", [("timeline", "identifier"), *rows])
    data = source({"_target_": "reading.Prefixed"}, path, tmp_path)
    [table] = read_rows(data.parts, data.request, data.settings)
    assert table["timeline"].to_pylist() == ["1,5", "2,5", "3,5"]
    assert table["reason"].to_pylist() == [None, None, "missing identifier"]
