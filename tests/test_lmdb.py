"""LMDB databases in their usual forms."""

import json
import pickle

import lmdb
import msgpack
import pytest

from kindling_project.engine import UserError
from tests.harness import ROOT, prepare, tiny_overrides

FILES = sorted(ROOT.glob("samples/shapes/*/*"))


def database(path, entries):
    with lmdb.open(str(path), subdir=path.suffix != ".lmdb") as env, env.begin(write=True) as txn:
        for key, value in entries.items():
            txn.put(key.encode(), value)
    return f"data.path={path}"


@pytest.mark.parametrize("form", ["cells", "msgpack"])
def test_images_keep_their_labels(tmp_path, form):
    entries = {"num-samples": b"%d" % len(FILES), "__keys__": pickle.dumps([1, 2])}
    for number, file in enumerate(FILES):
        row = {"image": file.read_bytes(), "label": file.parent.name}
        if form == "cells":
            entries[f"image-{number:09d}"] = row["image"]
            entries[f"label-{number:09d}"] = row["label"].encode()
        else:
            entries[f"{number:09d}"] = msgpack.packb(row)
    model = tiny_overrides("image_classification", tmp_path)
    path = database(tmp_path / "shapes", entries)
    source = prepare(tmp_path, "image_classification", path, *model).source
    assert source["label"].to_pylist() == [file.parent.name for file in FILES]
    assert [cell["bytes"] for cell in source["image"].to_pylist()] == [
        f.read_bytes() for f in FILES
    ]


def test_json_records_in_databases_named_after_splits(tmp_path):
    (tmp_path / "set").mkdir()
    for name, count in (("train.lmdb", 80), ("test", 20)):
        rows = {f"{name}-{n}": {"x": n + count, "label": "ab"[n % 2]} for n in range(count)}
        database(tmp_path / "set" / name, {k: json.dumps(v).encode() for k, v in rows.items()})
    data = prepare(tmp_path, "tabular", f"data.path={tmp_path / 'set'}", "data.columns.label=label")
    assert len(data.source) == 100 and len(data.rows("test")) == 20


def test_pickles_are_refused_unopened(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    path = database(tmp_path / "rows.lmdb", {str(n): pickle.dumps(Trap()) for n in range(9)})
    with pytest.raises(UserError, match="holds pickles"):
        prepare(tmp_path, "tabular", path)
    assert not (tmp_path / "ran").exists()


def test_another_file_is_refused(tmp_path):
    (tmp_path / "office.mdb").write_bytes(b"Standard Jet DB" * 1000)
    with pytest.raises(UserError, match="as an LMDB database"):
        prepare(tmp_path, "tabular", f"data.path={tmp_path / 'office.mdb'}")
