"""Hashes of what a torch Dataset holds. They do not change with where its files are kept."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
import xxhash
from torch.utils.data import Dataset

from ..cache import Cache
from ..files import read_json, write_json
from ..fingerprints import digest, file_state
from ..seeding import seed_globals

#: Files are read whole up to this total. Beyond it, only the starts of a sample are read.
WHOLE_FILES = 2 << 30
SAMPLED_FILES = 1000
SAMPLED_ITEMS = 32
#: The folders before a file's name.
FOLDERS = re.compile(r"^.*[/\\](?=[^/\\]+\.\w{2,5}$)")


class MapDataset(Protocol):
    """A map-style torch Dataset that has a length."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


def dataset_contents(dataset: MapDataset) -> str:
    """Hashes the tables, arrays and lists that a dataset holds, and a few of its items."""
    state = xxhash.xxh3_128()
    for piece in _pieces(dataset):
        state.update(piece)
    rows = np.unique(np.linspace(0, len(dataset) - 1, min(len(dataset), SAMPLED_ITEMS), dtype=int))
    # The items are read twice, because one may draw from a generator that cannot be seeded here.
    first = [_outline(_item(dataset, row)) for row in rows.tolist()]
    second = [_outline(_item(dataset, row)) for row in rows.tolist()]
    repeatable = first == second
    return digest(state.hexdigest(), repeatable and first)


def item_hash(dataset: MapDataset, row: int) -> int:
    return content_hash(_item(dataset, row))


def content_hash(value: object) -> int:
    """Hashes the tensors, numbers and texts within a value."""
    return xxhash.xxh3_64_intdigest(b"\0".join(_pieces([value])))


def file_contents(paths: list[Path], cache: Cache) -> str:
    """Hashes the files at or under the paths. They are read again only if one has been touched."""
    listed = (sorted(path.rglob("*")) if path.is_dir() else [path] for path in paths)
    files = [file for group in listed for file in group if file.is_file()]

    def build(folder: Path) -> None:
        state = xxhash.xxh3_128()
        whole = sum(file.stat().st_size for file in files) <= WHOLE_FILES
        sample = files if whole else files[:: 1 + len(files) // SAMPLED_FILES]
        for file in sample:
            with file.open("rb") as content:
                while block := content.read(1 << 20):
                    state.update(block)
                    if not whole:
                        break
        write_json(folder / "hash.json", state.hexdigest())

    if not files:
        return ""
    return read_json(cache.entry("contents", file_state(files), build) / "hash.json")


def _item(dataset: MapDataset, row: int) -> object:
    seed_globals(0)
    return dataset[row]


def _pieces(value: object, depth: int = 0) -> Iterator[bytes]:
    """Yields the bytes of the data within a value. Other objects, such as open files, give none."""
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().to_dense()
        value = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    elif hasattr(value, "getpixel"):  # It is a Pillow image.
        value = np.asarray(value)
    if depth > 8:
        return
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OUT":
        yield value.tobytes()
    elif isinstance(value, str):
        yield FOLDERS.sub("", value).encode(errors="backslashreplace") + b"\0"
    elif isinstance(value, int | float | bytes | np.generic):
        yield repr(value).encode()
    else:
        for member in _members(value):
            yield from _pieces(member, depth + 1)


def _members(value: object) -> Iterable[object]:
    """Returns the values inside a container, in a repeatable order."""
    if isinstance(value, pd.DataFrame):
        return [column for _, column in value.items()]
    if isinstance(value, pd.Series | pa.Array | pa.ChunkedArray):
        return [np.asarray(value)]
    if isinstance(value, pa.Table):
        return value.columns
    if isinstance(value, Dataset):
        # A single string is a setting and not data, and a memory-mapped file may be huge.
        return [item for item in vars(value).values() if not isinstance(item, str | np.memmap)]
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]
    if isinstance(value, np.ndarray):
        return value.ravel()
    return value if isinstance(value, list | tuple) else ()


def _outline(item: object) -> object:
    """Summarises an item so coarsely that another processor's rounding does not change it."""
    if isinstance(item, torch.Tensor | np.ndarray | float) or hasattr(item, "getpixel"):
        if isinstance(item, torch.Tensor):
            values = np.asarray(item.detach().cpu().to_dense().double())
        else:
            values = np.asarray(item)
        if values.dtype.kind in "biuf":
            return f"{values.shape} {np.nansum(np.abs(values, dtype=float)):.3g}"
    if isinstance(item, list | tuple | Mapping):
        return [_outline(member) for member in _members(item)]
    return b"".join(_pieces(item)).hex()
