"""Applies a Preprocessor and the Target together: the one path from rows to a batch.

Training, evaluation, streams and prediction all go through this, so they cannot drift apart.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from ..sources.base import BOOKKEEPING, no_reason
from ..sources.cells import FILE, LIST_MARK, as_text
from .preprocessor import Preprocessor
from .rows import Examples, Rows, Stats
from .targets import Target


class FileCell(TypedDict):
    """A cell that holds a file, by its content or by its path."""

    bytes: bytes | None
    path: str | None


class Encoded(NamedTuple):
    """Rows that are encoded as they come, without the cache."""

    examples: Examples
    #: The numbers of the examples that can be used.
    usable: np.ndarray
    #: For each input row, why it cannot be used, or null.
    reasons: pa.Array


class Encoder:
    """Encodes, fits and collates rows. With `predicting`, the rows have no answers."""

    def __init__(self, preprocessor: Preprocessor, stats: Stats, predicting: bool = False) -> None:
        self.preprocessor = preprocessor.with_stats(stats)
        self.predicting = predicting
        self.target = Target(**stats["target"]) if "target" in stats else None

    def encode(
        self, rows: pa.Table, index: Sequence[int] | None = None, with_hashes: bool = True
    ) -> pa.Table | None:
        """Encodes the rows that have no `reason` yet, and adds the column `index` to them.

        Returns None if there are no such rows. Only splitting and fingerprints need the hashes.
        """
        usable = no_reason(rows["reason"])
        if not usable.any():
            return None
        rows = rows if usable.all() else rows.filter(usable)
        if self.predicting:
            encoded = self.preprocessor.encode_for_prediction(rows)
        else:
            encoded = self.preprocessor.encode(rows)
        columns = {name: _column(values) for name, values in encoded.items()}
        reasons = [pa.array(columns.pop("reason", [None] * len(rows)), pa.string())]
        if self.target and "label" in rows.column_names:
            columns["label"], faults = self.target.encode(rows["label"])
            reasons.append(pa.array(faults, pa.string()))
        if with_hashes and "key" not in columns:
            columns["key"] = input_keys(rows, self.preprocessor.answer_roles)
        if with_hashes and not self.target:  # The data's fingerprint must cover the answers too.
            answers = [name for name in self.preprocessor.answer_roles if name in rows.column_names]
            columns["answer"] = hash_cells(rows, answers)
        columns["index"] = np.flatnonzero(usable) if index is None else np.array(index)[usable]
        return pa.table(columns | {"reason": pc.coalesce(*reasons)})

    def encode_now(self, rows: pa.Table) -> Encoded:
        """Encodes rows without the cache, for streams and for prediction."""
        reasons = rows["reason"].combine_chunks()
        encoded = self.encode(rows, with_hashes=False)
        if encoded is None:
            return Encoded(Examples(pa.table({})), np.zeros(0, int), reasons)
        new_reasons = encoded["reason"].combine_chunks()
        reasons = pc.replace_with_mask(reasons, reasons.is_null(), new_reasons)
        return Encoded(Examples(encoded), np.flatnonzero(new_reasons.is_null()), reasons)

    def fit(self, train: Rows) -> Stats:
        stats = self.preprocessor.stats | self.preprocessor.fit(train)
        if self.target:
            stats["target"] = stats["target"] | self.target.fit(train)
        return stats

    def collate(self, rows: Rows) -> Any:
        batch = self.preprocessor.collate(rows)
        if self.target and "label" in rows.examples:
            batch[self.preprocessor.label_key] = self.target.collate(rows)
        return batch


def _column(values: object) -> object:
    if isinstance(values, np.ndarray) and values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
    return values


def input_keys(rows: pa.Table, answers: tuple[str, ...]) -> np.ndarray:
    """Returns a hash of what the model is given in each row."""
    return hash_cells(rows, input_names(rows, answers))


def input_names(rows: pa.Table, answers: tuple[str, ...]) -> list[str]:
    skipped = (*BOOKKEEPING, *answers, "group", "time")
    return [name for name in rows.column_names if name not in skipped]


def file_identity(file: FileCell | None) -> str | None:
    """Returns a hash of the file's content if the cell holds it, and otherwise its path."""
    if not file:
        return None
    return xxhash.xxh3_64_hexdigest(file["bytes"]) if file["bytes"] else file["path"]


def _trimmed(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Texts that differ only in the spaces around them count as duplicates."""
    return pc.if_else(pc.ends_with(text, LIST_MARK), text, pc.utf8_trim_whitespace(text))


def hash_cells(rows: pa.Table, names: list[str]) -> np.ndarray:
    """Returns each row's hash of these columns. Columns of files are skipped."""
    keys = np.zeros(len(rows), np.uint64)
    for name in names:
        column = rows[name]
        if column.type != FILE:
            # Text is hashed, so that a table has the same keys in every file format.
            text = _trimmed(column) if column.type == pa.string() else as_text(column)
            cells = text.fill_null("").to_numpy(False)
            keys = keys * np.uint64(1_000_003) + pd.util.hash_array(cells, categorize=False)
    return keys
