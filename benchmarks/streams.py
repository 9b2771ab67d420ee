"""Times a stream beside `datasets` and litdata on the same shards: python streams.py DATA

Every side reads shuffled rows from the same files and makes batches of tensors, on one core. Texts
are tokenized. A table has 14 numbers and a class.
"""

import csv
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ |= {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from common import ROUNDS, header, ratios, row, spread

from kindling_project import engine

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SHARDS, SHARD_ROWS, BATCH, STEPS = 32, 25_000, 32, 4000
FEATURES = [f"x{number}" for number in range(14)]


def write_shards(data: Path, folder: Path) -> None:
    """Each text joins two of banking77's, so that few are copies of each other."""
    with (data / "banking77/train.csv").open(encoding="utf-8", newline="") as file:
        texts = list(csv.reader(file))[1:]
    generator = random.Random(0)
    for number in range(SHARDS):
        pairs = (generator.sample(texts, 2) for _ in range(SHARD_ROWS))
        rows = [{"text": f"{a[0]} {b[0]}", "label": a[1]} for a, b in pairs]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"parquet/{number}.parquet", 5000)
        lines = "".join(json.dumps(each) + "\n" for each in rows)
        (folder / f"jsonl/{number}.jsonl").write_text(lines)
        numbers = np.random.default_rng(number).normal(size=(14, SHARD_ROWS))
        table = pa.table(
            dict(zip(FEATURES, numbers, strict=True)) | {"label": (numbers[0] > 0) * 1}
        )
        pq.write_table(table, folder / f"table/{number}.parquet", 5000)


def is_table(shards: Path) -> bool:
    return shards.name.startswith("table")


def collate_table(rows: list[Any]) -> Any:
    features = torch.tensor([[each[name] for name in FEATURES] for each in rows])
    return features, torch.tensor([each["label"] for each in rows])


def kindling(shards: Path, first: int = 0, bookmarks: Any = ()) -> Any:
    settings = (f"data.path={shards}", f"data.cache_dir={shards}-cache", f"data.batch_size={BATCH}")
    settings += ("data.streaming=true", "data.num_workers=0", "trainer.max_steps=1000000")
    experiment = "tabular" if is_table(shards) else "text_classification"
    datamodule = engine.build_datamodule(engine.compose(experiment, *settings))
    datamodule.setup("fit")
    datamodule.start = (0, first)
    datamodule.data.bookmarks.update(bookmarks)
    return datamodule.train_dataloader()


def hub_stream(shards: Path) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    kind = "json" if shards.name == "jsonl" else "parquet"
    rows = datasets.load_dataset(kind, data_files=f"{shards}/*", streaming=True)["train"]
    rows = rows.shuffle(0, buffer_size=10_000)
    if is_table(shards):
        return torch.utils.data.DataLoader(rows, BATCH, collate_fn=collate_table)
    rows = rows.map(
        lambda some: tokenizer(some["text"]), batched=True, remove_columns=["text", "label"]
    )
    collate = transformers.DataCollatorWithPadding(tokenizer)
    return torch.utils.data.DataLoader(rows, BATCH, collate_fn=collate)


def litdata_stream(shards: Path) -> Any:
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    litdata.index_parquet_dataset(str(shards))
    rows = litdata.StreamingDataset(str(shards), item_loader=ParquetLoader(), shuffle=True)

    def collate(some: list[Any]) -> Any:
        return tokenizer([each["text"] for each in some], padding=True, return_tensors="pt")

    chosen = collate_table if is_table(shards) else collate
    return litdata.StreamingDataLoader(rows, batch_size=BATCH, collate_fn=chosen)


def rate(loader: Any) -> float:
    start = time.process_time()
    count = sum(1 for _ in itertools.islice(loader, STEPS))
    return count * BATCH / (time.process_time() - start)


def resuming(shards: Path, step: int) -> float:
    """Returns the seconds until a resumed run has had a batch from each of its lanes."""
    reader, bookmarks = kindling(shards).dataset.reader, {}
    for earlier in range(step - 4, step):  # This reads its way there, as the first job would have.
        bookmarks |= reader.rows_at(earlier, torch.arange(BATCH).numpy())[1]
    loader = kindling(shards, step, bookmarks)
    start = time.perf_counter()
    list(itertools.islice(loader, 4))
    return time.perf_counter() - start


def main(data: Path) -> None:
    pa.set_cpu_count(1)
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind in ("parquet", "jsonl", "table"):
            (folder / kind).mkdir()
        write_shards(data, folder)
        # litdata adds an index to its folder, so it gets links to the same files.
        for kind in ("parquet", "table"):
            shutil.copytree(folder / kind, folder / f"{kind}-indexed", copy_function=os.link)
        header("Shards", "Peer", "Peer, rows/s", "Kindling, rows/s", "Ratio")
        for kind, peer, make, path in (
            ("parquet", "datasets", hub_stream, "parquet"),
            ("jsonl", "datasets", hub_stream, "jsonl"),
            ("parquet", "litdata", litdata_stream, "parquet-indexed"),
            ("table", "datasets", hub_stream, "table"),
            ("table", "litdata", litdata_stream, "table-indexed"),
        ):
            pairs = [
                (rate(make(folder / path)), rate(kindling(folder / kind))) for _ in range(ROUNDS)
            ]
            theirs, ours = zip(*pairs, strict=True)
            row(kind, peer, spread(theirs, ",.0f"), spread(ours, ",.0f"), ratios(ours, theirs))
        header("Shards", "Resuming at step 100, s", "At step 100,000, s")
        for kind in ("parquet", "jsonl"):
            row(kind, *(f"{resuming(folder / kind, step):.2f}" for step in (100, 100_000)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
