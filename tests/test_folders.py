"""Folders, split lists, archives and shards, with one file for each row."""

import io
import shutil
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image
from reading import cells, module, prepared

from kindling_project.engine.errors import UserError


def picture(seed):
    noise = np.random.default_rng(seed).integers(0, 255, (6, 6, 3), np.uint8)
    return Image.fromarray(noise).resize((48, 48), Image.Resampling.BICUBIC)


def make(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / name, "PNG")
    return folder


def test_class_names_are_never_taken_for_splits(tmp_path):
    used = ["dev/my_test_1.png", "test_tube/a.PNG", "train/b.png", "train/deep/c.png", "x/d.png"]
    folder = make(
        tmp_path / "数据 [1]",
        *used,
        ".hidden/e.png",
        "train/._b.png",
        "__MACOSX/x/f.png",
        "loose.png",
    )
    (folder / "x/notes.pdf").touch()
    data = module("image", folder, tmp_path)
    assert cells(data.prepared, "row", "label", "split") == [
        (n, n.split("/")[0], "train") for n in used
    ]
    assert data.prepared.report["dropped"][0]["examples"][0]["row"] == "loose.png"
    assert "x/notes.pdf" in data.source.notes[0]


def test_split_folders(tmp_path):
    folder = make(
        tmp_path / "d",
        "Train/test_tube/a.png",
        "Train/train/b.png",
        "val/train/c.png",
        "test/test_tube/d.png",
    )
    expected = [
        ("test_tube", "train"),
        ("train", "train"),
        ("train", "validation"),
        ("test_tube", "test"),
    ]
    assert cells(prepared("image", folder), "label", "split") == expected


def test_split_lists(tmp_path):
    folder = make(
        tmp_path / "d",
        "images/cat/a.png",
        "images/dog/b c.png",
        "images/dog/d.png",
        "images/dog/e.png",
    )
    (folder / "train.txt").write_text("./images/cat/a.png\r\ndog\\b c.png\r\n")
    (folder / "val.txt").write_text("d cat\n")
    data = prepared("image", folder)
    assert cells(data, "label", "split") == [
        ("cat", "train"),
        ("dog", "train"),
        ("cat", "validation"),
    ]
    assert data.report["dropped"][0]["reason"] == "left out: in no split list"


def test_a_table_beside_the_images_gives_their_labels(tmp_path):
    folder = make(tmp_path / "d", "images/a.png", "images/b.png")
    (folder / "labels.csv").write_text("image;label\nimages\\a.png;cat\nimages/b.png;dog\n")
    assert cells(prepared("image", folder), "label") == [("cat",), ("dog",)]


def test_folders_of_texts(tmp_path):
    for name in ("good/1.txt", "bad/2.txt", "README.txt"):
        (tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "d" / name).write_text(f"About {name}\n")
    assert cells(prepared("text", tmp_path / "d"), "text", "label") == [
        ("About bad/2.txt", "bad"),
        ("About good/1.txt", "good"),
    ]


@pytest.mark.parametrize("format", ["zip", "gztar"])
def test_archives(tmp_path, format):
    folder = make(tmp_path / "pets", "cat/a.png", "dog/b.png")
    archive = shutil.make_archive(tmp_path / "d", format, tmp_path, "pets")
    assert (
        prepared("image", archive, tmp_path).report["fingerprint"]
        == prepared("image", folder).report["fingerprint"]
    )


def add(archive, name, content=b"", **fields):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    for field, value in fields.items():
        setattr(member, field, value)
    archive.addfile(member, io.BytesIO(content))


def test_webdataset_shards(tmp_path):
    for shard in ("train-0", "train-1", "val-0"):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for number in range(2):
                picture(number).save(buffer := io.BytesIO(), "JPEG")
                add(archive, f"{shard}{number}.jpg", buffer.getvalue())
                add(archive, f"{shard}{number}.cls", b"%d" % number)
    data = prepared("image", tmp_path / "*.tar")
    assert (data.report["rows"]["train"], data.report["rows"]["validation"]) == (4, 2)
    assert cells(data, "row", "label")[-1] == ("val-01", "1")


def test_image_arrays(tmp_path):
    pixels = np.stack([picture(seed) for seed in range(2)])
    for name, array in (("last", pixels), ("first", pixels.transpose(0, 3, 1, 2) / 255)):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "image.npy", array)
        np.save(tmp_path / name / "label.npy", np.arange(2))
    folder = make(tmp_path / "files", "0/a.png", "1/b.png")
    assert (
        len(
            {
                prepared("image", path).report["fingerprint"]
                for path in (folder, tmp_path / "last", tmp_path / "first")
            }
        )
        == 1
    )


def test_an_archive_never_writes_outside_its_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr("../../outside.csv", "x")
    with tarfile.open(tmp_path / "b.tar", "w") as archive:
        add(archive, "link", type=tarfile.SYMTYPE, linkname=str(tmp_path))
        add(archive, "link/outside.csv", b"x")
    for name in ("a.zip", "b.tar"):
        with pytest.raises(UserError, match=name):
            prepared("text", tmp_path / name)
    assert not list(tmp_path.rglob("outside.csv"))


def test_oversized_archives_and_images_are_refused_by_their_headers(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr("d.csv", "x")
        zipped.filelist[0].file_size = 2 * 10**9
    with pytest.raises(UserError, match="past the limit"):
        prepared("text", tmp_path / "a.zip")

    folder = make(tmp_path / "d", "a/1.png", "b/2.png", "b/huge.png", "b/cut.png")
    content = bytearray((folder / "b/huge.png").read_bytes())
    content[16:24] = struct.pack(">II", 13100, 13100)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (folder / "b/huge.png").write_bytes(content)
    (folder / "b/cut.png").write_bytes((folder / "b/cut.png").read_bytes()[:300])
    cut, huge = prepared("image", folder).report["dropped"][0]["examples"]
    assert "truncated" in cut["reason"]
    assert "over 170,000,000 pixels" in huge["reason"]


def test_near_duplicates_stay_together_and_conflicts_are_reported(tmp_path):
    folder = make(tmp_path / "d", *(f"{'ab'[n % 2]}/{n}.png" for n in range(40)))
    for number in range(40):
        label = "b" if number == 0 else "ab"[number % 2]
        picture(number).resize((64, 64)).save(folder / f"{label}/{number}.jpg", quality=95)
    data = prepared("image", folder, split={"test": 0.3, "validation": 0.3})
    names = [row[2:-4] for (row,) in cells(data, "row")]
    assert len(set(zip(names, data.splits, strict=True))) == 40
    assert data.report["conflicting_labels"] == [["a/0.png", "b/0.jpg"]]


def test_split_folders_with_longer_names_inside_a_wrapper(tmp_path):
    names = [f"data/{split}/{label}/a.png" for split in ("seg_train", "seg_test") for label in "xy"]
    expected = [("x", "train"), ("y", "train"), ("x", "test"), ("y", "test")]
    assert cells(prepared("image", make(tmp_path / "d", *names)), "label", "split") == expected
