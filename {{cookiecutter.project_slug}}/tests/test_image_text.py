import numpy as np
import pytest
from PIL import Image

from kindling_project.engine.errors import UserError
from kindling_project.engine.preprocessing.rows import Rows

from . import tiny
from .harness import prepare, tiny_overrides, train, write_csv


def pictures(folder, names):
    """Noise, with channel n % 3 of the n-th at its brightest."""
    folder.mkdir()
    for n, name in enumerate(names):
        pixels = np.random.default_rng(n).integers(0, 120, (32, 32, 3), np.uint8)
        pixels[..., n % 3] = 255
        Image.fromarray(pixels).save(folder / f"{name}.png")


def questions(folder):
    pictures(folder / "images", range(30))
    rows = [(f"images/{n}.png", "rgb"[c], n % 3 == c) for c in range(3) for n in range(30)]
    return write_csv(folder / "d.csv", [("image", "text", "label"), *rows])


def load(folder, path, *overrides):
    options = tiny_overrides("image_text", folder)
    return prepare(folder, "image_text", f"data.path='{path}'", *options, *overrides)


def test_an_image_is_cached_once_and_stays_in_one_split(tmp_path):
    data = load(tmp_path, questions(tmp_path))
    assert len(data.examples.column("pixels").drop_null()) == 30
    numbers = np.array(data.ids(np.arange(90)), int) % 30
    assert len(set(zip(numbers, data.splits, strict=True))) == 30
    assert set(data.splits) == {0, 1, 2}
    images = data.encoder.collate(Rows(data.examples, np.arange(90)))["image"]
    assert images[:, 0, 0].argmax(1).tolist() == (numbers % 3).tolist()


def test_an_answer_that_needs_both_inputs_is_learnt(tmp_path):
    options = (
        *tiny_overrides("image_text", tmp_path),
        "optimizer.lr=1e-3",
        "trainer.max_epochs=40",
    )
    tiny.encoder(tmp_path / "model", initializer_range=0.3)  # so that texts differ from the start
    scores = train(tmp_path, "image_text", "run", f"data.path={questions(tmp_path)}", *options)
    assert scores["test/accuracy"] == 1


def test_two_recordings_are_paired_by_the_nearest_time(tmp_path):
    pictures(tmp_path / "camera", [f"cam_20240501_1200{second:02}" for second in (0, 1, 2, 30)])
    seconds = {"a": "01.4", "b": "00.2", "c": "10.0", "d": "01.6"}
    rows = [(f"2024-05-01 12:00:{time}", text, text > "a") for text, time in seconds.items()]
    log = write_csv(tmp_path / "log.csv", [("time", "text", "label"), *rows])
    pair = (
        f"data.pair.path='{tmp_path / 'camera'}'",
        "data.split.validation=0",
        "data.split.test=0",
    )
    data = load(tmp_path, log, *pair)
    paired = {row["text"]: row for row in data.source.to_pylist()}
    assert [paired[text]["image"]["path"][-6:-4] for text in "abd"] == ["01", "00", "02"]
    assert "no partner" in paired["c"]["reason"]
    assert any("1 of the 4 rows" in text and "120030" in text for text in data.report["warnings"])
    with pytest.raises(UserError, match="tolerance"):
        load(tmp_path, log, *pair, "data.pair.tolerance=0.01")
