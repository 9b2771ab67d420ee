"""Rows a second from the training loader, on one core: python benchmarks/feeds.py DATA [FEED ...]

Each is timed beside the usual pipelines on the same rows, in alternating rounds.
"""

import itertools
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import peer_feeds
import soundfile
import torch
from common import ROUNDS, header, ratios, row

from kindling_project import engine

IMAGES = [peer_feeds.image_folder, peer_feeds.timm_images, peer_feeds.litdata_images]
#: The experiment and its overrides, and the peers.
FEEDS = {
    "Images, decoded cache": ("image_classification data.path={}/trashnet", IMAGES),
    "Images, JPEG cache": (
        "image_classification data.path={}/trashnet preprocessor.decoded_cache_gb=0",
        IMAGES[2:],
    ),
    "Detection": ("object_detection data.path={}/bccd", [peer_feeds.voc_boxes]),
    "Audio": (
        "audio_classification data.path=sounds",
        [peer_feeds.sounds, peer_feeds.stored_sounds],
    ),
    "Text": (
        "text_classification data.path={}/banking77 data.columns.label=category",
        [peer_feeds.padded_texts],
    ),
    "Table": (
        "tabular data.path={}/adult data.columns.label=target data.batch_size=256",
        [peer_feeds.tensors],
    ),
    "Forecasting": (
        "forecasting data.path={}/etth1/ETTh1.csv data.columns.time=date preprocessor.horizon=96",
        [peer_feeds.tensors],
    ),
}


def rate(loader: Iterable[Any], rows: int) -> float:
    """Over whole epochs of `rows` rows."""
    start = time.perf_counter()
    for epochs in itertools.count(1):
        for _ in loader:
            pass
        if (seconds := time.perf_counter() - start) > 1.5:
            return epochs * rows / seconds
    raise AssertionError


def write_sounds() -> None:
    """Noise of 2 to 6 seconds, in stereo at 44.1 kHz."""
    generator = np.random.default_rng(0)
    for number in range(200):
        (folder := Path(f"sounds/{number % 4}")).mkdir(parents=True, exist_ok=True)
        samples = generator.uniform(-0.5, 0.5, (generator.integers(88_200, 264_600), 2))
        soundfile.write(folder / f"{number}.wav", samples, 44_100)


def main(data_folder: Path, *names: str) -> None:
    torch.set_num_threads(1)
    write_sounds()
    header("Feed", "Peer", "Peer, rows/s", "Kindling, rows/s", "Ratio")
    for name in names or FEEDS:
        text, peers = FEEDS[name]
        overrides = [item.format(data_folder) for item in text.split()]
        datamodule = engine.build_datamodule(engine.compose(*overrides, "data.num_workers=0"))
        datamodule.setup("fit")
        data = datamodule.data
        size, rows = data.settings.batch_size, len(data.prepared.rows("train"))
        loaders = [datamodule.train_dataloader(), *(make(data.prepared, size) for make in peers)]
        rounds = [[rate(loader, rows) for loader in loaders] for _ in range(ROUNDS + 2)]
        ours, *theirs = zip(*rounds[1:], strict=True)
        for make, rates in zip(peers, theirs, strict=True):
            row(
                name, make.__doc__, f"{mean(rates):,.0f}", f"{mean(ours):,.0f}", ratios(ours, rates)
            )


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        # litdata empties these folders.
        os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = f"{scratch}/litdata_data"
        os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = f"{scratch}/litdata_chunks"
        main(folder, *sys.argv[2:])
