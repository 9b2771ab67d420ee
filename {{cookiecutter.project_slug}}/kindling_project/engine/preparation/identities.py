"""Hashes that recognise a row in other files, whatever its position or its preprocessing."""

import io
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from ..cache import Cache
from ..fingerprints import code_state
from ..preprocessing.encoding import FileCell
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.torch_dataset import TorchRows
from ..sources import cells
from ..sources.base import FEATURE, Request
from ..sources.cells import Cells

#: In a list of inputs, this name tells equal rows apart by the order in which they occur.
OCCURRENCE = "#"
#: A file is identified by its size, and by this many bytes from its start and from its middle.
FILE_BYTES = 1 << 15
BATCH_ROWS = 1 << 16
PRIME = np.uint64(1_000_003)


class Identities:
    """Gives the hashes of all rows of `source`, and caches them beside the entry `encoded`."""

    def __init__(
        self,
        source: pa.Table,
        preprocessor: Preprocessor,
        request: Request,
        cache: Cache,
        encoded: Path,
    ) -> None:
        self.source = source
        self.preprocessor = preprocessor
        self.request = request
        self.cache = cache
        self.encoded = encoded

    def of(self, inputs: list[str]) -> np.ndarray | None:
        """Returns each row's hash of these columns, or None if the rows lack one of them."""
        if not {*inputs} <= {*self.source.column_names, OCCURRENCE}:
            return None

        def build(folder: Path) -> None:
            if isinstance(self.preprocessor, TorchRows) and "position" in inputs:
                hashes = self.preprocessor.item_hashes()
            else:
                starts = range(0, len(self.source), BATCH_ROWS)
                batches = (self.source.slice(start, BATCH_ROWS) for start in starts)
                hashes = np.concatenate([hash_rows(batch, inputs) for batch in batches])
            if OCCURRENCE in inputs:
                occurrence = pd.Series(hashes).groupby(hashes).cumcount().to_numpy(np.uint64)
                hashes = hashes * PRIME + occurrence
            np.save(folder / "hashes.npy", hashes)

        key = [self.encoded.name, inputs, code_state(Identities)]
        return np.load(self.cache.entry("identities", key, build) / "hashes.npy")

    def ids(self, numbers_too: bool) -> np.ndarray:
        """Hashes the rows' ids. Ids that are just row numbers give 0, unless `numbers_too`."""
        ids = self.source["row"]
        numbers = pa.array(np.arange(len(ids))).cast(pa.string())
        if not numbers_too and pc.all(pc.equal(ids, numbers)).as_py():
            return np.zeros(len(ids), np.uint64)
        return hash_texts(ids)

    def ties(self) -> dict[str, np.ndarray]:
        """Hashes each row's group, and the file that it shares with other rows. 0 means none."""
        none = np.zeros(len(self.source), np.uint64)
        role = self.request.shared_role
        groups = self.of(["group"])
        shared = self.of([role]) if role else None
        return {
            "group": none if groups is None else groups,
            "shared": none if shared is None else shared,
        }


def hash_rows(rows: pa.Table, inputs: list[str]) -> np.ndarray:
    hashes = np.ones(len(rows), np.uint64)  # A hash of 0 would mean that the row is not known.
    for name in inputs:
        if name != OCCURRENCE:
            hashes = hashes * PRIME + _hash_column(name, rows[name])
    return hashes


def hash_texts(texts: Cells) -> np.ndarray:
    return pd.util.hash_array(texts.fill_null("").to_numpy(False), categorize=False)


def _hash_column(name: str, column: pa.ChunkedArray) -> np.ndarray:
    """Hashes each cell, ignoring what saving a file again may change.

    That covers 1 against 1.0, line ends, case, and the spelling of missing values.
    """
    if column.type == cells.FILE:
        return np.array([_hash_file(file.as_py()) for file in column], np.uint64)
    if column.type != pa.string():
        column = cells.as_text(column)
    if name == "group":
        return hash_texts(cells.to_names(column))
    if not name.startswith((FEATURE, "time", "label")):
        return hash_texts(pc.binary_join(pc.ascii_split_whitespace(pc.utf8_lower(column)), " "))
    distinct = pc.unique(column).fill_null("")
    numbers = cells.to_numbers(distinct)
    if np.isnan(numbers).any():
        numbers = cells.to_times(distinct)
    # The last 16 of 52 bits are rounded away, since programs differ in a float's last digit.
    hashes = pd.util.hash_array(((numbers + 0.0).view(np.uint64) + (1 << 15)) >> 16) + 1
    words = np.isnan(numbers)
    hashes[words] = hash_texts(pc.utf8_lower(distinct.filter(words)))
    hashes[cells.is_missing(distinct)] = 0
    return hashes[pc.index_in(column.fill_null(""), distinct).to_numpy()]


def _hash_file(file: FileCell | None) -> int:
    try:
        with _opened(file) as content:
            start = content.read(FILE_BYTES)
            size = content.seek(0, os.SEEK_END)
            content.seek(size // 2)
            return xxhash.xxh3_64_intdigest(b"%d %b%b" % (size, start, content.read(FILE_BYTES)))
    except (OSError, ValueError):  # Encoding has already listed this row as unreadable.
        return 0


def _opened(file: FileCell | None) -> io.BufferedIOBase:
    if file and file["bytes"]:
        return io.BytesIO(file["bytes"])
    path = file["path"] if file else None
    return open(path or "", "rb")
