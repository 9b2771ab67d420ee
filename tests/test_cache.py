"""The cache is never stale and never half-written."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from reading import Lengths, cells, prepared
from test_folders import make, picture
from test_resume import wait_until

from kindling_project.engine.preprocessing.rows import Rows
from tests import tiny
from tests.harness import Command, read_csv, read_json, write_csv


def entries(folder):
    return {
        path.name for path in (folder / ".cache").rglob("*") if path.is_dir() and "-" in path.name
    }


def edit_in_place(path, content):
    before = path.stat()
    assert len(content) == before.st_size
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_edit_that_keeps_size_and_mtime_is_seen(tmp_path):
    path = write_csv(tmp_path / "d.csv", [("text", "label"), ("one", "a"), ("two", "b")])
    prepared("text", path)
    edit_in_place(path, path.read_bytes().replace(b"two", b"six"))
    assert cells(prepared("text", path), "text") == [("one",), ("six",)]


def test_so_is_one_to_an_image_that_a_table_names(tmp_path):
    make(tmp_path, "a.png")
    for seed in (1, 2):
        picture(seed).save(tmp_path / f"{seed}.bmp")
    path = write_csv(tmp_path / "d.csv", [("image", "label"), ("a.png", "a"), ("1.bmp", "b")])
    before = prepared("image", path).report["fingerprint"]
    edit_in_place(tmp_path / "1.bmp", (tmp_path / "2.bmp").read_bytes())
    assert prepared("image", path).report["fingerprint"] != before


def test_what_rebuilds_the_encoding_and_what_does_not(tmp_path):
    model = tiny.encoder(tmp_path / "model")

    def new_entries(*arguments):
        before = entries(tmp_path)
        Command(
            tmp_path, "prepare", "+experiment=text_classification", "model.name=model", *arguments
        ).succeeds()
        return sorted(name.partition("-")[0] for name in entries(tmp_path) - before)

    assert new_entries() == ["encoded", "rows", "splits"]
    assert new_entries("optimizer.lr=1", "seed=5", "data.batch_size=3") == []
    assert new_entries("data.split.folds=3") == ["splits"]
    assert new_entries("preprocessor.max_length=8") == ["encoded", "splits"]
    file = model / "tokenizer.json"
    edit_in_place(file, file.read_bytes().replace(b'"parcel"', b'"lecrap"'))
    assert new_entries() == ["encoded", "splits"]

    assert "encoded-" in Command(tmp_path, "cache").succeeds()
    (tmp_path / ".cache/data/mine").mkdir()
    Command(tmp_path, "cache", "clear=true").succeeds()
    assert not entries(tmp_path)
    assert (tmp_path / ".cache/data/mine").exists()


def test_an_edit_to_a_helper_of_the_users_function_is_seen(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def fix(row):\n  from helper import SUFFIX\n  return {'label': row['label'] + SUFFIX}"
    )
    for suffix in ("1", "22"):
        (tmp_path / "helper.py").write_text(f"SUFFIX = '{suffix}'")
        Command(
            tmp_path, "prepare", "+experiment=tabular", "data.map=mine.fix", "run_dir=run"
        ).succeeds()
        assert read_json(tmp_path / "run/data_report.json")["labels"] == [
            f"left{suffix}",
            f"stayed{suffix}",
        ]


SLOW_MAP = """
import os, pathlib, time
def slow(row):
    if not pathlib.Path(mark := f"building-{os.getpid()}").exists():
        pathlib.Path(mark).touch()
        time.sleep(3)
    return {}
"""


@pytest.mark.parametrize("kill_builder", [False, True])
def test_two_jobs_on_a_cold_cache(tmp_path, kill_builder):
    (tmp_path / "mine.py").write_text(SLOW_MAP)
    arguments = ("+experiment=tabular", "data.map=mine.slow")
    first = Command(tmp_path, "prepare", *arguments, "run_dir=first")
    wait_until(lambda: list(tmp_path.glob("building-*")))
    second = Command(tmp_path, "prepare", *arguments, "run_dir=second")
    first.kill() if kill_builder else first.succeeds()
    second.succeeds()
    assert len(list(tmp_path.glob("building-*"))) == 1 + kill_builder
    assert len(read_csv(tmp_path / "second/splits.csv")) == 400
    assert not list(tmp_path.rglob("*.partial"))


def test_parallel_encoding_gives_the_same_examples(tmp_path):
    rows = [("x" * n if n % 12 > 3 else "", n % 2) for n in range(60)]
    path = write_csv(tmp_path / "d.csv", [("text", "label"), *rows])
    alone, parallel = (
        prepared("text", path, tmp_path / str(n), num_proc=n, max_dropped=1) for n in (0, 3)
    )
    assert parallel.examples.table.to_pydict() == alone.examples.table.to_pydict()
    index = parallel.rows("train")[::-3]
    assert Rows(parallel.examples, index).array("length").tolist() == list(
        map(int, parallel.ids(index))
    )


def left_half(row):
    with Image.open(row["image"]) as image:
        return {"image": image.crop((0, 0, 24, 48))}


def test_a_source_with_its_own_preprocessing_follows_its_files(tmp_path):
    wide, plain = (
        make(tmp_path / "wide", "cat/a.png"),
        make(tmp_path / "plain", "cat/b.png", "dog/c.png"),
    )
    paths = [{"path": str(wide), "map": "test_cache.left_half"}, str(plain)]
    before = prepared("image", paths, tmp_path)
    assert cells(before, "row", "label") == [
        ("cat/a.png", "cat"),
        ("cat/b.png", "cat"),
        ("dog/c.png", "dog"),
    ]
    assert before.examples.column("height").to_pylist() == [36, 18, 18]
    picture(9).save(wide / "cat/a.png")
    assert prepared("image", paths, tmp_path).report["fingerprint"] != before.report["fingerprint"]


@pytest.mark.parametrize("pattern", ["rows-*/*.arrow", "encoded-*/*", "splits-*/*.npy", "*/*"])
@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 3)])
def test_an_entry_whose_files_were_purged_is_built_again(tmp_path, pattern, damage):
    path = write_csv(tmp_path / "d.csv", [("text", "label"), ("one", "a"), ("three", "b")])
    prepared("text", path)
    for file in (tmp_path / ".cache").glob(pattern):
        damage(file)
    assert prepared("text", path).examples.column("length").to_pylist() == [3, 5]


def test_an_unpacked_archive_that_lost_a_file_is_unpacked_again(tmp_path):
    folder = make(tmp_path / "photos", "cat/a.png", "cat/b.png", "dog/c.png")
    archive = shutil.make_archive(folder, "zip", folder)
    before = cells(prepared("image", archive, tmp_path), "row")
    next(tmp_path.glob(".cache/unpacked-*/cat/a.png")).unlink()
    assert cells(prepared("image", archive, tmp_path), "row") == before


class Counting(Lengths):
    """Keeps its settings in forms that are not plain attributes."""

    def __init__(self, words=(), file=None):
        self.words = set(Path(file).read_text().split() if file else words)

    def encode(self, rows):
        return {"length": [len(self.words & {text}) for text in rows["text"].to_pylist()]}


def test_the_key_covers_the_preprocessors_section_and_the_files_that_it_names(tmp_path):
    path = write_csv(tmp_path / "d.csv", [("text", "label"), ("one", "a"), ("two", "b")])

    def counts(**section):
        data = prepared({"_target_": "test_cache.Counting"} | section, path)
        return data.examples.column("length").to_pylist()

    for word, expected in (("one", [1, 0]), ("two", [0, 1])):
        (tmp_path / "words.txt").write_text(word)
        assert counts(words=[word]) == counts(file=str(tmp_path / "words.txt")) == expected
