"""Streams: no row twice, no hang on unequal shards, and a resume that loses nothing."""

import json

import pytest
from probes import batches

from tests.harness import read_csv, start, train, write_csv

STREAM = ("task._target_=probes.TableProbe", "data.streaming=true", "data.stream_head=60")
STREAM += (
    "data.batch_size=10",
    "trainer.max_steps=24",
    "model.dropout=0",
    "trainer.val_check_interval=8",
)


@pytest.fixture
def shards(lab):
    (lab / "shards").mkdir()
    for name, numbers in {"a": range(7), "b": range(7, 230), "c": range(230, 300)}.items():
        rows = [("oops" if n == 100 else n, "ab"[n % 2]) for n in numbers]
        write_csv(lab / f"shards/{name}.csv", [("x", "label"), *rows])
    return "data.path=shards"


def test_one_reader_gives_any_ranks_workers_and_resumes_the_same_batches(lab, shards):
    stream = (*STREAM, shards, "data.stream_lanes=1")
    one = train(lab, "tabular", "one", *stream, LOG="one")
    layout = ("trainer.devices=3", "data.num_workers=2")
    assert start(lab, "tabular", "run", *stream, *layout, AT="9:1:SIGTERM").wait() == 143
    assert train(lab, "tabular", "run", *stream, "trainer.devices=2") == pytest.approx(
        one, abs=1e-4
    )
    assert batches(lab) == batches(lab, "one")

    trained = [row for rows in batches(lab).values() for row in rows]
    held_out = {
        int(row["row"]) for row in read_csv(lab / "run/splits.csv") if row["split"] != "train"
    }
    assert len(held_out) == 12
    assert sorted(trained) == sorted(set(range(252)) - held_out - {100})
    assert json.loads((lab / "run/dropped.jsonl").read_text()) == {
        "row": "100",
        "reason": "x is not a number: 'oops'",
    }


def test_an_endless_generator(lab):
    feed = ("data.path=null", "data.dataset={_target_: probes.feed}")
    train(lab, "tabular", "run", *STREAM, *feed, "trainer.devices=2", "data.num_workers=1")
    trained = [row for rows in batches(lab).values() for row in rows]
    assert len(set(trained)) == len(trained) == 240
    assert "needs data.streaming=true" in start(lab, "tabular", "other", *feed).is_refused()


@pytest.mark.parametrize(
    "setting", ["data.sampler=balanced", "data.split.folds=3", "trainer.max_steps=-1"]
)
def test_what_a_stream_cannot_honour_is_refused(lab, shards, setting):
    assert (
        setting.partition("=")[0]
        in start(lab, "tabular", "run", *STREAM, shards, setting).is_refused()
    )
