"""The settings and methods of a Preprocessor that most tasks leave as they are."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar, TypedDict

import numpy as np
import pyarrow as pa

from ..sources.base import Layout, Reader, Request
from .rows import Columns, Examples, Rows

#: Facts for the data report, and warnings as whole sentences.
Description = tuple[dict[str, object], list[str]]


class DrawnBox(TypedDict):
    #: Either "truth" or "forecast".
    kind: str
    corners: list[float]
    label: str


class Picture(TypedDict):
    """An image in a report. `address` is a data URL."""

    address: str
    width: int
    height: int
    boxes: list[DrawnBox]


class PreprocessorHooks:
    #: The roles whose cells are files, each with the suffixes that a folder is searched for.
    file_roles: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    #: Functions that recognise an arrangement of files, such as class folders. They are tried in
    #: turn before a path is read as tables.
    layouts: ClassVar[tuple[Layout, ...]] = ()
    #: The number of rows in each call of `encode`.
    encode_batch_size: ClassVar[int] = 4096
    #: The arguments that only `collate` reads. Changing them does not encode the data again.
    #: A subclass does not inherit this list, since its `encode` may read them.
    collate_settings: ClassVar[tuple[str, ...]] = ()
    #: The key under which each batch gets the target.
    label_key: ClassVar[str] = "label"
    #: The pretrained model's folder, if a tokenizer or other settings were read from it.
    folder: Path | None = None

    def readers(self) -> dict[str, Reader]:
        """Returns readers for further file formats. The one for .txt also gets unknown suffixes."""
        return {}

    def adjust_request(self, request: Request) -> Request:
        """Changes what is asked of the sources, for example to get all of a table's columns."""
        return request

    def cache_key(self) -> object:
        """Returns what `survey` and `encode` depend on, apart from the config and the code."""
        unused = ("stats", *vars(type(self)).get("collate_settings", ()))
        values = vars(self).items()
        return {name: value for name, value in values if name not in unused and _is_data(value)}

    def ties(self, rows: Rows) -> tuple[dict[str, np.ndarray], list[str]]:
        """Returns arrays that are equal for rows which must stay in one split, and warnings.

        Each array is named after what such rows share, as in "an image". The name "copies" stands
        for near-duplicates.
        """
        return {}, []

    def loss_terms(self, examples: Examples, splits: np.ndarray) -> np.ndarray | None:
        """Override this if a row's loss terms depend on the splits. A row with 0 is in no batch."""
        if "loss_terms" not in examples:
            return None
        return examples.column("loss_terms").to_numpy()

    def count_truncated(self, rows: Rows) -> int:
        """Override this if rows are truncated in `collate`, and not in `encode`."""
        if "truncated" not in rows.examples or not len(rows):
            return 0
        return int(rows.array("truncated").sum())

    def decode(self, rows: Rows, names: list[str]) -> Columns:
        """Returns these encoded columns as a person should see them when indexing a split."""
        return {name: rows.values(name) for name in names}

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        """Returns what the model gets of each row, in words and numbers, for the data report.

        `source` has the same rows as they were read. The engine adds each one's id and label.
        """
        return [{} for _ in range(len(rows))]

    def find_misreading(self, source: pa.Table, rows: Rows) -> str | None:
        """Returns the cause and the remedy, if the first training rows are plainly misread."""
        return None

    def describe(self, train: Rows) -> Description:
        """Returns facts and warnings for the data report."""
        return {}, []

    def plots(self, train: Rows) -> list[tuple[str, dict[str, list[tuple[float, float]]]]]:
        """Returns charts for the data report, each as a title and the points of named lines."""
        return []

    def finish_predictions(
        self, tables: Iterator[pa.Table], names: dict[str, str]
    ) -> Iterator[pa.Table]:
        """May rearrange the predictions, which have a row for each input row.

        `names` says how the data spells the column of each role and feature.
        """
        return tables

    def pictures(self, batch: Columns) -> Iterator[Picture]:
        """Yields a picture of each row of a batch. The reports may take only the first few."""
        return iter(())

    def save(self, folder: Path) -> None:
        """Adds the files that are needed to prepare inputs, such as a tokenizer, to an export."""


def _is_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return not any(map(callable, value))
    return isinstance(value, str | int | float | dict | None)
