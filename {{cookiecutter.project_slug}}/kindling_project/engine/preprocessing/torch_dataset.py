"""Lets a plain map-style torch Dataset take part in splits, the batch plan and resuming.

Nothing of it is cached: the pipeline sees only row numbers. If the dataset has the attribute
`targets` (one class for each row), splits are stratified; if it has `groups`, they stay together.
"""

import random
import time
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
import xxhash
from torch.utils.data import Dataset, IterableDataset, default_collate

from ..cache import Cache
from ..errors import check_choice
from ..fingerprints import digest
from ..seeding import seed_globals
from ..settings import DataSettings
from ..sources.base import SPLIT_NAMES, Part, Request
from .contents import dataset_contents, file_contents, item_hash
from .preprocessor import Preprocessor
from .rows import Columns, Rows, Stats


def is_torch_dataset(value: object) -> bool:
    items = value.values() if isinstance(value, Mapping) else [value]
    return all(
        isinstance(item, Dataset) and not isinstance(item, IterableDataset) for item in items
    )


#: A run records a hash of every item, for later runs that start from it, if that takes no longer.
READING_SECONDS = 20
#: What Python's and NumPy's generators give after the seed 0.
FIRST_DRAWS = random.Random(0).random(), np.random.RandomState(0).random()


class TorchRows(Preprocessor):
    """`plain` and `augmented` hold the same rows: a Dataset, or one for each split by name."""

    roles = ("position",)
    optional_roles = ("stratum",)
    encode_batch_size = 1 << 20
    #: Python's and NumPy's generators are slow to seed, so that waits until an item draws from one.
    seeds_all = False

    def __init__(self, plain: Any, augmented: Any, settings: DataSettings) -> None:
        named = plain if isinstance(plain, Mapping) else {"train": plain}
        for name in named:
            check_choice("data.dataset's split", name, SPLIT_NAMES)
        self.names = list(named)
        self.plain = list(named.values())
        self.augmented = list(augmented.values()) if isinstance(augmented, Mapping) else [augmented]
        self.starts = np.cumsum([0, *map(len, self.plain)])
        path = Path(settings.path) if isinstance(settings.path, str) else None
        self.state = _quick_hash(self.plain, path)
        self.settings = settings

    @cached_property
    def contents(self) -> str:
        """Changes with the datasets' contents. It is the second part of the data's fingerprint."""
        given = self.settings.path, self.settings.validation_path, self.settings.test_path
        paths = [Path(path).expanduser() for path in given if isinstance(path, str)]
        files = file_contents(paths, Cache(self.settings.cache_dir))
        return digest(files, list(map(dataset_contents, self.plain)))

    def cache_key(self) -> object:
        return self.state, self.contents

    def item_hashes(self) -> np.ndarray:
        hashes = [item_hash(dataset, row) for dataset in self.plain for row in range(len(dataset))]
        return np.array(hashes, np.uint64)

    def is_quick_to_read(self) -> bool:
        """Whether `item_hashes` would take under READING_SECONDS."""
        dataset = max(self.plain, key=len)
        rows = range(0, len(dataset), 1 + len(dataset) // 16)
        start = time.perf_counter()
        for row in rows:
            item_hash(dataset, row)
        return (time.perf_counter() - start) / len(rows) * self.starts[-1] < READING_SECONDS

    def source(self) -> tuple[list[Part], Request]:
        parts = [
            Part(
                f"data.dataset ({name})", partial(self._read, n), [self.state, n], SPLIT_NAMES[name]
            )
            for n, name in enumerate(self.names)
        ]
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

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        positions = rows["position"].cast(pa.int64()).to_numpy()
        columns = {
            "position": positions,
            "key": positions.astype(np.uint64) ^ np.uint64(self.state),
        }
        if "stratum" in rows.column_names:
            strata = pd.Index(self.stats["strata"])
            columns["stratum"] = strata.get_indexer(rows["stratum"].to_pylist()).clip(0)
        return columns

    def decode(self, rows: Rows, names: list[str]) -> Columns:
        positions = rows.array("position")
        holders = np.searchsorted(self.starts, positions, side="right") - 1
        pairs = zip(holders.tolist(), (positions - self.starts[holders]).tolist(), strict=True)
        items = [self.plain[holder][offset] for holder, offset in pairs]
        return {"item": items} | super().decode(rows, names)

    def collate(self, rows: Rows) -> Any:
        positions = rows.array("position")
        sets = self.augmented if rows.training else self.plain
        holders = np.searchsorted(self.starts, positions, side="right") - 1
        offsets, items = (positions - self.starts[holders]).tolist(), []
        seed_globals(0)
        seed_item = seed_globals if self.seeds_all else torch.default_generator.manual_seed
        for holder, offset, seed in zip(holders.tolist(), offsets, rows.seeds, strict=True):
            seed_item(seed)
            items.append(sets[holder][offset])
        if not self.seeds_all and (random.random(), np.random.random()) != FIRST_DRAWS:  # noqa: NPY002
            self.seeds_all = True
            return self.collate(rows)
        return getattr(sets[0], "collate", default_collate)(items)


def _quick_hash(sets: list[Any], path: Path | None) -> int:
    """Covers the lengths, the arrays and lists that the datasets hold, and the files' sizes.

    It is part of stored runs' fingerprints, so it must not change.
    """
    state = xxhash.xxh3_64(str(list(map(len, sets))).encode())
    labels = [
        np.asarray(getattr(own, name, 0)).tolist() for own in sets for name in ("targets", "groups")
    ]
    for value in (str(labels).encode(), *(value for own in sets for value in vars(own).values())):
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, torch.Tensor):
                item = item.detach().cpu().flatten().view(torch.uint8).numpy()
            if type(item) is np.ndarray and item.dtype != object:
                state.update(item.tobytes())
            elif isinstance(item, int | float | bytes):
                state.update(str(item).encode())
    files = sorted(path.rglob("*")) if path and path.is_dir() else [path] if path else []
    state.update(str([file.stat().st_size for file in files if file.is_file()]).encode())
    return state.intdigest()
