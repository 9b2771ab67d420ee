"""Lets a plain map-style torch Dataset take part in splits, the batch plan and resuming.

Nothing of it is cached: the pipeline sees only row numbers. If the dataset has the attribute
`targets` (one class for each row), splits are stratified; if it has `groups`, they stay together.
With `loss_terms` (a count for each row), a mean over tokens or pixels is exact on any devices.
"""

import random
import time
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
import xxhash
from torch.utils.data import Dataset, IterableDataset, default_collate

from ..cache import Cache
from ..errors import UserError, check_choice
from ..fingerprints import digest
from ..seeding import seed_globals
from ..settings import DataSettings
from ..sources.base import SPLIT_NAMES, Part, Request
from .contents import MapDataset, dataset_contents, file_contents, item_hash
from .preprocessor import Preprocessor
from .rows import Columns, Examples, Rows, Stats


def is_torch_dataset(value: object) -> bool:
    items = value.values() if isinstance(value, Mapping) else [value]
    return all(
        isinstance(item, Dataset) and not isinstance(item, IterableDataset) for item in items
    )


def loss_terms_of(dataset: Any) -> np.ndarray | None:
    """Returns a Dataset's attribute `loss_terms`, which counts each row's terms of the loss."""
    if getattr(dataset, "loss_terms", None) is None:
        return None
    terms = np.asarray(dataset.loss_terms, float)
    if terms.shape != (len(dataset),) or not (terms >= 0).all():
        name = type(dataset).__name__
        raise UserError(f"{name}.loss_terms must have one number, 0 or more, for each row.")
    return terms


#: A run records a hash of every item, for later runs that start from it, if reading them all
#: takes less than this.
READING_SECONDS = 20
#: What Python's and NumPy's generators give after the seed 0.
FIRST_DRAWS = random.Random(0).random(), np.random.RandomState(0).random()


class TorchRows(Preprocessor):
    """Adapts a torch Dataset to the Preprocessor interface.

    `plain` and `augmented` hold the same rows. Each is a Dataset, or a mapping from split names to
    Datasets.
    """

    roles = ("position",)
    optional_roles = ("stratum",)
    encode_batch_size = 1 << 20
    #: Python's and NumPy's generators are slow to seed, so they are seeded for each item only once
    #: an item has been seen to draw from them.
    seeds_all = False

    def __init__(self, plain: object, augmented: object, settings: DataSettings) -> None:
        named = _by_split(plain)
        for name in named:
            check_choice("data.dataset's split", name, SPLIT_NAMES)
        self.names = list(named)
        self.plain = list(named.values())
        self.augmented = list(_by_split(augmented).values())
        self.starts = np.cumsum([0, *map(len, self.plain)])
        path = Path(settings.path) if isinstance(settings.path, str) else None
        self.state = _quick_hash(self.plain, path)
        self.settings = settings

    @cached_property
    def contents(self) -> str:
        """A hash of the datasets' contents. It is the second part of the data's fingerprint."""
        settings_paths = self.settings.path, self.settings.validation_path, self.settings.test_path
        paths = [Path(path).expanduser() for path in settings_paths if isinstance(path, str)]
        files = file_contents(paths, Cache(self.settings.cache_dir))
        return digest(files, list(map(dataset_contents, self.plain)))

    def cache_key(self) -> object:
        return self.state, self.contents

    def item_hashes(self) -> np.ndarray:
        hashes = [item_hash(dataset, row) for dataset in self.plain for row in range(len(dataset))]
        return np.array(hashes, np.uint64)

    def is_quick_to_read(self) -> bool:
        """Estimates whether `item_hashes` would take under READING_SECONDS."""
        dataset = max(self.plain, key=len)
        rows = range(0, len(dataset), 1 + len(dataset) // 16)
        start = time.perf_counter()
        for row in rows:
            item_hash(dataset, row)
        return (time.perf_counter() - start) / len(rows) * self.starts[-1] < READING_SECONDS

    def source(self) -> tuple[list[Part], Request]:
        parts = []
        for number, name in enumerate(self.names):
            read = partial(self._read, number)
            state = [self.state, number]
            parts.append(Part(f"data.dataset ({name})", read, state, SPLIT_NAMES[name]))
        return parts, Request({"position": "position"}, {"stratum": "targets", "group": "groups"})

    def _read(self, number: int) -> Iterator[pa.Table]:
        columns = {"position": np.arange(self.starts[number], self.starts[number + 1])}
        for name in ("targets", "groups"):
            values = np.asarray(getattr(self.plain[number], name, 0))
            if values.ndim == 1 and (name == "groups" or values.dtype.kind != "f"):
                columns[name] = values
        yield pa.table(columns)

    def survey(self, rows: pa.Table) -> Stats:
        if "stratum" not in rows.column_names:
            return {}
        return {"strata": sorted(rows["stratum"].drop_null().unique().to_pylist())}

    def encode(self, rows: pa.Table) -> Columns:
        positions = rows["position"].cast(pa.int64()).to_numpy()
        columns = {
            "position": positions,
            "key": positions.astype(np.uint64) ^ np.uint64(self.state),
        }
        if "stratum" in rows.column_names:
            strata = pd.Index(self.stats["strata"])
            columns["stratum"] = strata.get_indexer(rows["stratum"].to_pylist()).clip(0)
        return columns

    def loss_terms(self, examples: Examples, splits: np.ndarray) -> np.ndarray | None:
        stated = [terms for terms in map(loss_terms_of, self.plain) if terms is not None]
        if not stated:
            return None
        if len(stated) < len(self.plain):
            raise UserError("If one split's Dataset has `loss_terms`, all of them need it.")
        return np.concatenate(stated)[examples.column("position").to_numpy()]

    def _locate(self, rows: Rows) -> Iterator[tuple[int, int]]:
        """Yields the number of the dataset that holds each row, and the row's index in it."""
        positions = rows.array("position")
        numbers = np.searchsorted(self.starts, positions, side="right") - 1
        return zip(numbers.tolist(), (positions - self.starts[numbers]).tolist(), strict=True)

    def decode(self, rows: Rows, names: list[str]) -> Columns:
        items = [self.plain[number][index] for number, index in self._locate(rows)]
        return {"item": items} | super().decode(rows, names)

    def collate(self, rows: Rows) -> Any:
        datasets = self.augmented if rows.training else self.plain
        seed_globals(0)
        seed_item = seed_globals if self.seeds_all else torch.default_generator.manual_seed
        items = []
        for (number, index), seed in zip(self._locate(rows), rows.seeds, strict=True):
            seed_item(seed)
            items.append(datasets[number][index])
        # If an item drew from Python's or NumPy's generator, the batch is made again, fully seeded.
        if not self.seeds_all and (random.random(), np.random.random()) != FIRST_DRAWS:  # noqa: NPY002
            self.seeds_all = True
            return self.collate(rows)
        return getattr(datasets[0], "collate", default_collate)(items)


def _by_split(datasets: object) -> Mapping[str, MapDataset]:
    if isinstance(datasets, Mapping):
        return datasets
    return {"train": cast(MapDataset, datasets)}


def _quick_hash(sets: list[MapDataset], path: Path | None) -> int:
    """Hashes the lengths, the arrays and lists that the datasets hold, and the files' sizes.

    It is part of stored runs' fingerprints, so it must not change.
    """
    state = xxhash.xxh3_64(str(list(map(len, sets))).encode())
    labels = [
        np.asarray(getattr(dataset, name, 0)).tolist()
        for dataset in sets
        for name in ("targets", "groups")
    ]
    attributes = [value for dataset in sets for value in vars(dataset).values()]
    for value in (str(labels).encode(), *attributes):
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, torch.Tensor):
                item = item.detach().cpu().flatten().view(torch.uint8).numpy()
            if type(item) is np.ndarray and item.dtype != object:
                state.update(item.tobytes())
            elif isinstance(item, int | float | bytes):
                state.update(str(item).encode())
    files = []
    if path:
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
    state.update(str([file.stat().st_size for file in files if file.is_file()]).encode())
    return state.intdigest()
