"""Reads NumPy and HDF5 files batch by batch. The .npy files of a folder form one table."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

from ..errors import UserError, listing
from ..fingerprints import file_state
from .base import SPLIT_NAMES, Part, Request
from .files import Finder, name_splits
from .names import column_key
from .records import to_column

SUFFIXES = (".npy", ".h5", ".hdf5")


def find_arrays(finder: Finder, folder: Path, files: list[str]) -> list[Part] | None:
    """Finds the parts in array files, unless a table fits the task. This function is a Layout."""
    splits = name_splits(
        [file for file in files if file.lower().endswith(SUFFIXES)], finder.settings.splits
    )
    if not splits or finder.fitting_tables(folder, files):
        return None
    groups = defaultdict(list)
    for file, split in splits.items():
        group = os.path.dirname(file) if file.lower().endswith(".npy") else file
        groups[split or "train", group].append(folder / file)
    finder.note_unused(folder, files, splits)
    return [
        Part(listing(paths), partial(_read, paths, finder.request), file_state(paths), split)
        for (split, _), paths in groups.items()
    ]


def _open(path: Path) -> dict[str, np.ndarray | h5py.Dataset]:
    """Opens a file's arrays without loading them. Each is named after its file or HDF5 dataset."""
    try:
        if path.suffix.lower() != ".npy":
            return {k: item for k, item in h5py.File(path).items() if getattr(item, "ndim", 0)}
        words = [word for word in column_key(path.stem).split("_") if word not in SPLIT_NAMES]
        return {"_".join(words) or "x": np.load(path, mmap_mode="r", allow_pickle=False)}
    except (ValueError, OSError) as error:
        raise UserError(f"{path} is not a plain array file: {error}") from error


def _read(paths: list[Path], request: Request) -> Iterator[pa.Table]:
    """Reads arrays as the columns of one table.

    A matrix becomes the columns name_0, name_1 and so on. In an array with more dimensions, each
    row is an image.
    """
    arrays = {name: array for path in paths for name, array in _open(path).items()}
    lengths = {name: array.shape[:1] for name, array in arrays.items()}
    if len(set(lengths.values()) - {()}) != 1:
        raise UserError(f"The arrays {listing(paths)} need equal lengths, and have {lengths}.")
    roles = set(map(column_key, request.columns.values()))
    width = sum(array.shape[1] for array in arrays.values() if array.ndim == 2)
    rows = request.rows_per_batch(width)
    for start in range(0, max(lengths.values())[0], rows):
        columns = {}
        for name, array in arrays.items():
            block = np.asarray(array[start : start + rows])
            name = column_key(name)
            if block.ndim > 2:
                columns[name] = to_column(list(block))
            elif block.ndim == 2 and not (name in roles and block.shape[1] == 1):
                columns |= {f"{name}_{n}": pa.array(cells) for n, cells in enumerate(block.T)}
            else:
                columns[name] = pa.array(block.reshape(-1))
        yield pa.table(columns)
