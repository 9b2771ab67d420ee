"""Folders, file names and split words mean what their makers meant."""

import io
import tarfile
import zipfile
from dataclasses import replace

import cv2
import datasets
import numpy as np
import pandas as pd
import pytest
from reading import cells, pipeline, prepared

from kindling_project.engine import Rows, UserError
from kindling_project.engine.series.inputs import future_times
from tests.harness import prepare, write_csv


def png(seed, top=255, dtype=np.uint8):
    pixels = np.random.default_rng(seed).integers(top, size=(8, 8, 3), dtype=dtype, endpoint=True)
    return cv2.imencode(".png", pixels)[1].tobytes()


def write_images(folder, names, **options):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png(number, **options))
    return folder


def counts(data):
    return list(data.report["rows"].values())


def test_doubled_split_folders_hold_the_classes(tmp_path):
    names = [
        f"seg_{s}/seg_{s}/{label}/{n}.png"
        for s in ("train", "test")
        for label in "ab"
        for n in range(2)
    ]
    data = prepared("image", write_images(tmp_path / "set", [*names, "seg_pred/seg_pred/0.png"]))
    assert (data.report["labels"], counts(data)) == (["a", "b"], [4, 0, 4, 1])


def test_a_table_may_name_files_without_their_folder_and_suffix(tmp_path):
    folder = write_images(
        tmp_path / "set", [f"{s}/{n}.png" for s in ("train", "test") for n in range(4)]
    )
    write_csv(folder / "labels.csv", [("image", "label"), *((n, "ab"[n % 2]) for n in range(4))])
    write_csv(folder / "sample_submission.csv", [("image", "label"), (0, "a")])
    files = [file["path"] for (file,) in cells(prepared("image", folder), "image")]
    assert files == [str(folder / f"train/{n}.png") for n in range(4)]


def test_a_pattern_takes_the_label_the_group_and_the_split_from_names(tmp_path):
    names = [f"{label}_{who}_{take}.png" for label in "01" for who in "xy" for take in range(3)]
    options = {"name_pattern": "{label}_{group}_{split}", "splits": {"train": "*", "test": [0]}}
    data = prepared("image", write_images(tmp_path / "set", names), **options)
    expected = {(n, n[0], n[2], "test" if n[4] == "0" else "train") for n in names}
    assert set(cells(data, "row", "label", "group", "split")) == expected


def test_twelve_bit_colour_fills_the_range(tmp_path):
    names = [f"{label}/0.png" for label in "ab"]
    data = prepared("image", write_images(tmp_path / "set", names, top=4095, dtype=np.uint16))
    [image] = data.encoder.preprocessor.images(Rows(data.examples, np.zeros(1, int)))
    original = cv2.imread(str(tmp_path / "set/a/0.png"), cv2.IMREAD_UNCHANGED)[..., ::-1]
    assert np.abs(image - original * (255 / 4095)).max() <= 0.5


def test_a_tar_from_a_mac_is_read(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for n in range(2):
            for name, content in ((f"{n}.cls", b"ab"[n : n + 1]), (f"{n}.png", png(n))):
                for prefix in ("._", ""):
                    member = tarfile.TarInfo(prefix + name)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    assert cells(prepared("image", tmp_path / "a.tar"), "row", "label") == [("0", "a"), ("1", "b")]


def test_images_that_a_dataset_streams_from_a_zip_are_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for n in range(2):
            archive.writestr(f"{n}.png", png(n))
    files = [{"path": f"zip://{n}.png::{tmp_path}/a.zip", "bytes": None} for n in range(2)]
    rows = datasets.Dataset.from_dict({"image": files, "label": ["a", "b"]})
    own = replace(
        pipeline("image", None, tmp_path),
        make_dataset=lambda: rows.cast_column("image", datasets.Image()),
    )
    assert counts(own.split(own.encode(own.read())).prepared) == [2, 0, 0, 0]


def test_an_unknown_split_word_is_refused_until_it_is_named(tmp_path):
    words = ["Train", "holdout", "eval", "test_hard"]
    rows = [(f"row {n}", "ab"[n // 4 % 2], words[n % 4]) for n in range(16)]
    path = write_csv(tmp_path / "a.csv", [("text", "label", "part"), *rows])
    with pytest.raises(UserError, match="'holdout', 'eval'"):
        prepared("text", path, columns={"split": "part"})
    splits = {"validation": "eval", "test": ["holdout", "test_*"]}
    assert counts(prepared("text", path, columns={"split": "part"}, splits=splits)) == [4, 4, 8, 0]


@pytest.mark.parametrize("as_files", [False, True])
def test_splits_with_one_meaning_are_not_pooled_unasked(tmp_path, as_files):
    sizes = {"train_sft": 4, "train_gen": 6, "test_sft": 2}
    parts = datasets.DatasetDict(
        (
            name,
            datasets.Dataset.from_dict(
                {"text": [f"{name} {n}" for n in range(size)], "label": list("ab") * (size // 2)}
            ),
        )
        for name, size in sizes.items()
    )
    if as_files:
        for name, part in parts.items():
            part.to_parquet(tmp_path / f"set/data/{name}-00000-of-00001.parquet")
    else:
        parts.save_to_disk(tmp_path / "set")
    with pytest.raises(UserError, match=r"data\.splits\.train="):
        prepared("text", tmp_path / "set")
    assert counts(prepared("text", tmp_path / "set", splits={"train": "train_sft"})) == [4, 0, 2, 0]


def test_a_holdout_file_is_not_trained_on(tmp_path):
    (tmp_path / "set").mkdir()
    for name in ("rows", "holdout"):
        write_csv(
            tmp_path / f"set/{name}.csv",
            [("text", "label"), (f"{name} 0", "a"), (f"{name} 1", "b")],
        )
    with pytest.raises(UserError, match=r"holdout\.csv"):
        prepared("text", tmp_path / "set")
    assert counts(prepared("text", tmp_path / "set", splits={"test": "holdout"})) == [2, 0, 2, 0]


@pytest.mark.parametrize("seed", range(5))
def test_groups_with_a_split_by_time_leak_in_neither_way(tmp_path, seed):
    generator = np.random.default_rng(seed)
    groups = generator.integers(60, size=300)
    frame = pd.DataFrame({"who": groups, "time": 5 * groups + generator.integers(30, size=300)})
    frame.assign(x=range(300), label=["a", "b"] * 150).to_csv(tmp_path / "a.csv", index=False)
    split = {"by": "time", "validation": 0.2, "test": 0.2}
    data = prepared("table", tmp_path / "a.csv", columns={"group": "who"}, split=split)
    train, validation, test = (
        frame.iloc[data.rows(name)] for name in ("train", "validation", "test")
    )
    assert train.time.max() < validation.time.min() <= validation.time.max() < test.time.min()
    assert (
        train.who.nunique() + validation.who.nunique() + test.who.nunique()
        == pd.concat([train, validation, test]).who.nunique()
    )
    assert len(train) > 120 and len(test) >= 60


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (pd.bdate_range("2024-01-01", "2024-03-29"), "2024-04-01T00:00:00"),
        (pd.date_range("2024-02-01", "2024-04-10", tz="Europe/Oslo"), "2024-04-10T22:00:00+00:00"),
        (range(45292, 45352), "2024-03-01T00:00:00"),
    ],
)
def test_a_forecast_starts_on_the_series_next_day(tmp_path, times, following):
    path = write_csv(
        tmp_path / "a.csv", [("date", "sales"), *((t, n) for n, t in enumerate(times))]
    )
    options = (f"data.path={path}", "data.columns.time=date", "preprocessor.horizon=2")
    data = prepare(tmp_path, "forecasting", *options)
    assert future_times(data.examples.column("time")[-1].as_py(), data.stats)[0] == following
    assert data.report["details"]["missing_steps"] == 0
