"""Rows a second from the training loader, on one core: python benchmarks/feeds.py DATA

Each is timed beside the usual pipeline on the same rows, in alternating rounds.
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from common import compose
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from kindling_project.data.rows import Rows
from kindling_project.runs import build


def rate(loader: Iterable[Any], batch_size: int) -> float:
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    next(batches)
    count, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < 1.5:
        next(batches)
        count += batch_size
    return count / seconds


def usual_images(folder: Path, prepared: Any) -> Any:
    steps = [transforms.RandomResizedCrop(224, (0.4, 1)), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
    return DataLoader(ImageFolder(folder, transforms.Compose(steps)), 32, shuffle=True)


def usual_text(folder: Path, prepared: Any) -> Any:
    rows = datasets.Dataset(prepared.examples.table.select(["input_ids", "label"]))
    collator = transformers.DataCollatorWithPadding(prepared.encoder.preprocessor.tokenizer)
    return DataLoader(rows, 32, shuffle=True, collate_fn=collator)


def usual_table(folder: Path, prepared: Any) -> Any:
    batch = prepared.encoder.collate(Rows(prepared.examples, prepared.rows("train")))
    return DataLoader(TensorDataset(*batch.values()), 256, shuffle=True)


FEEDS = [
    (
        "Images, decoded cache",
        "ImageFolder with PIL",
        usual_images,
        "image_classification",
        "trashnet",
        [],
    ),
    (
        "Images, JPEG cache",
        "ImageFolder with PIL",
        usual_images,
        "image_classification",
        "trashnet",
        ["preprocessor.decoded_cache_gb=0"],
    ),
    (
        "Text",
        "DataCollatorWithPadding",
        usual_text,
        "text_classification",
        "banking77",
        ["data.columns.label=category"],
    ),
    (
        "Table",
        "TensorDataset",
        usual_table,
        "tabular",
        "adult",
        ["data.columns.label=target", "data.batch_size=256"],
    ),
]


def main(data_folder: str) -> None:
    torch.set_num_threads(1)
    print(
        "| Feed | Peer | Peer, rows/s | Kindling, rows/s | Ratio in each round |\n"
        + "| --- " * 5
        + "|"
    )
    for name, peer, make_peer, task, source, overrides in FEEDS:
        with tempfile.TemporaryDirectory() as cache:
            folder = Path(data_folder) / source
            data = build.datamodule(
                compose(task, f"data.path='{folder}'", f"data.cache_dir='{cache}'", *overrides)
            )
            loaders = make_peer(folder, data.prepared), data.loader("train", workers=0)
            rounds = [
                [rate(loader, data.settings.batch_size) for loader in loaders] for _ in range(3)
            ]
        means = " | ".join(f"{sum(rates) / 3:,.0f}" for rates in zip(*rounds, strict=True))
        print(
            f"| {name} | {peer} | {means} | {', '.join(f'{b / a:.1f}' for a, b in rounds)} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1])
