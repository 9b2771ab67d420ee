"""Streams that every rank and worker reads by itself."""

import collections
import gzip
import itertools
import json
import random

import buckets  # noqa: F401
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from probes import batches

from kindling_project import engine
from kindling_project.engine.batches.lane_reading import Bookmark
from kindling_project.engine.sources import lanes
from tests.harness import start, train, write_csv


def write(path, numbers, label=lambda n: "ab"[n % 2]):
    rows = [{"x": n, "note": "é" * (n % 7), "label": label(n)} for n in numbers]
    path.parent.mkdir(exist_ok=True, parents=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=37)
    elif path.suffix == ".csv":
        write_csv(path, [rows[0].keys(), *(row.values() for row in rows)])
    else:
        text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows).encode()
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


def stream(folder, *settings):
    usual = ("data.streaming=true", "data.stream_head=100", "trainer.max_steps=9")
    last = {text.partition("=")[0]: text for text in (*usual, *settings)}
    config = engine.compose("tabular", f"data.cache_dir={folder}/cache", *last.values())
    datamodule = engine.build_datamodule(config)
    datamodule.setup("fit")
    return datamodule.data


def numbers(table):
    return [int(float(cell)) for cell in table["feature:x"].to_pylist()]


def held_out(data):
    index = data.prepared.examples.column("index").to_numpy()
    rows = np.concatenate([data.prepared.rows(split) for split in ("validation", "test")])
    return set(numbers(data.prepared.source.take(index[rows])))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(lanes, "PIECE_BYTES", (700, 700))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv", ".jsonl.gz"])
def test_each_row_is_in_one_lane_and_any_layout_gets_the_same_batches(tmp_path, suffix, seed):
    generator = random.Random(seed)
    edges = [0, *sorted(generator.sample(range(1, 1500), generator.randrange(1, 9))), 1500]
    for number, (low, high) in enumerate(itertools.pairwise(edges)):
        write(tmp_path / f"shards/{number}{suffix}", range(low, high))
    count, size = generator.choice([2, 3, 8, 16]), generator.choice([7, 16])
    settings = (f"data.stream_lanes={count}", f"data.batch_size={size}")
    data = stream(tmp_path, f"data.path={tmp_path}/shards", *settings)

    reader, in_first_pass = data.batches(training=True).reader, []
    for lane in range(count):
        for window in reader._read_lane(0, lane, Bookmark()):
            if window.bookmark.cycle:
                break
            in_first_pass += numbers(window.rows)
    assert sorted(in_first_pass) == sorted(set(range(1500)) - held_out(data))

    whole, bookmarks = [], []
    for step in range(300):
        rows, own = reader.rows_at(step, np.arange(size))
        whole.append(numbers(rows))
        bookmarks.append((bookmarks[-1] if step else {}) | own)
    first, parts, workers = generator.randrange(1, 290), *generator.choices([1, 2, 3, 4], k=2)
    data.bookmarks.update(bookmarks[first - 1])
    for part in range(parts):
        readers = [data.batches(training=True).reader for _ in range(workers)]
        for step in range(first, 300):
            rows, _ = readers[step % workers].rows_at(step, np.arange(part, size, parts))
            assert numbers(rows) == whole[step][part::parts]


def test_a_worker_reads_only_its_own_pieces_and_a_resume_only_the_current_ones(tmp_path):
    write(tmp_path / "rows.jsonl", range(30_000))
    data = stream(tmp_path, f"data.path={tmp_path}/rows.jsonl", "data.batch_size=64")
    assert data.source.lanes.count == 32

    def pieces_read(steps, places):
        reader, opened = data.batches(training=True).reader, []
        read = reader.read
        reader.read = lambda parts: opened.append(parts[0].place) or read(parts)
        for step in steps:
            data.bookmarks.update(reader.rows_at(step, places)[1])
        return opened

    shares = [
        pieces_read(range(worker, 120, 4), np.arange(rank, 64, 2))
        for rank in range(2)
        for worker in range(4)
    ]
    everything = [piece for share in shares for piece in share]
    assert len(everything) - len(set(everything)) < 32 < len(everything) / 8
    assert len(pieces_read(range(120, 124), np.arange(64))) <= 3 * 32


def test_a_source_that_is_sorted_by_label_is_mixed_and_all_classes_are_found(tmp_path):
    write(tmp_path / "rows.parquet", range(8000), label=lambda n: f"class {n // 200}")
    data = stream(tmp_path, f"data.path={tmp_path}/rows.parquet", "data.stream_head=1000")
    assert len(data.stats["target"]["names"]) == 40
    reader = data.batches(training=True).reader
    labels = [reader.rows_at(step, np.arange(32))[0]["label"].to_pylist() for step in range(4)]
    assert len({label for batch in labels for label in batch}) > 15


def test_sources_mix_by_weight(tmp_path):
    for number in range(3):
        write(tmp_path / f"{number}.jsonl", range(10_000 * number, 10_000 * number + 900))
    sources = [f"{{path:{tmp_path}/{n}.jsonl,weight:{w}}}" for n, w in enumerate((6, 3, 1))]
    path = f"data.path=[{','.join(sources)}]"
    reader = stream(tmp_path, path, "data.batch_size=100").batches(training=True).reader
    rows = [n for step in range(8) for n in numbers(reader.rows_at(step, np.arange(100))[0])]
    counts = collections.Counter(number // 10_000 for number in rows)
    assert [counts[source] for source in range(3)] == pytest.approx([480, 240, 80], abs=8)
    assert len(set(rows)) == 800
    with pytest.raises(engine.UserError, match="Only a stream"):
        stream(tmp_path, path, "data.streaming=false")


def test_a_buckets_shards_are_fetched_as_they_are_needed(tmp_path, monkeypatch):
    monkeypatch.setenv("BUCKETS", str(tmp_path))
    for number in range(60):
        write(tmp_path / f"bucket/{number}.parquet", range(100 * number, 100 * number + 100))
    (tmp_path / "bucket/notes.json").write_text("{}")
    data = stream(tmp_path, "data.path=gs://bucket", "data.stream_lanes=4")
    reader = data.batches(training=True).reader
    assert len(set(numbers(reader.rows_at(0, np.arange(32))[0]))) == 32
    assert len((tmp_path / "downloads").read_text().split()) < 30
    assert not list(tmp_path.glob("cache/downloaded-*"))


@pytest.mark.parametrize("source", ["files", "datasets"])
def test_ranks_workers_accumulation_and_a_resume_give_the_run_of_one_process(lab, source):
    for number in range(9):
        write(lab / f"shards/{number}.csv", range(100 * number, 100 * number + 100))
    settings = ("task._target_=probes.TableProbe", "data.streaming=true", "data.stream_head=90")
    settings += ("data.batch_size=10", "trainer.max_steps=30", "model.dropout=0")
    if source == "files":
        settings += ("data.path=shards",)
    else:
        settings += ("data.path=null", "data.dataset={_target_: probes.sharded}")
    one = train(lab, "tabular", "one", *settings, LOG="one")
    layout = ("trainer.devices=2", "data.num_workers=2", "trainer.accumulate_grad_batches=2")
    assert start(lab, "tabular", "run", *settings, *layout, AT="19:1:SIGTERM").wait() == 143
    assert train(lab, "tabular", "run", *settings) == pytest.approx(one, abs=1e-4)
    assert batches(lab) == batches(lab, "one")
    assert json.loads((lab / "run/run.json").read_text())["stream_lanes"] == 8


def test_a_stream_that_began_with_one_reader_keeps_it(lab):
    """A run of an earlier release has no data.stream_lanes in its config."""
    for number in range(4):
        write(lab / f"shards/{number}.csv", range(100 * number, 100 * number + 100))
    settings = ("task._target_=probes.TableProbe", "data.streaming=true", "data.stream_head=90")
    settings += ("data.path=shards", "trainer.max_steps=8")
    one = train(lab, "tabular", "one", *settings, "data.stream_lanes=1", LOG="one")
    stopped = start(lab, "tabular", "run", *settings, "data.stream_lanes=1", AT="3:0:SIGTERM")
    assert stopped.wait() == 143
    config = lab / "run/config.yaml"
    config.write_text(config.read_text().replace("  stream_lanes: 1\n", ""))
    assert train(lab, "tabular", "run", *settings) == one
    assert batches(lab) == batches(lab, "one")
