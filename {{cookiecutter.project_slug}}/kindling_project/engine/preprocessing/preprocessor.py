"""A task's data half. It holds no weights and is cheap to pickle.

    survey(all rows) -> encode(rows), cached -> split -> fit(train) -> collate(batch)

Encoding comes before the split, so folds, seeds and split shares all share one cache. For the same
reason it may use only what `survey` found: the form of the data, never a statistic of it.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ..sources.base import Layout, Reader
from .rows import Examples, Rows

Stats = dict[str, Any]


class Preprocessor:
    #: The columns it needs. Each has its role's name unless `data.columns` gives another.
    roles: ClassVar[tuple[str, ...]] = ()
    #: Columns that it uses if the data has them.
    optional_roles: ClassVar[tuple[str, ...]] = ()
    #: Columns that it is given whenever the data has them, whatever the training data had.
    extra_roles: ClassVar[tuple[str, ...]] = ()
    #: Those of its roles that hold the answer, and so are absent when predicting.
    answer_roles: ClassVar[tuple[str, ...]] = ("label",)
    #: Roles whose cells are files, with the suffixes that a folder is searched for.
    file_roles: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    #: A file role whose files many rows share. All rows of a file are encoded in one call.
    shared_role: ClassVar[str | None] = None
    #: Functions that are asked in turn what a path holds, before it is taken for tables.
    layouts: ClassVar[tuple[Layout, ...]] = ()
    #: Whether a batch is made from other rows too, so that the data cannot come as a stream.
    needs_all_rows: ClassVar[bool] = False
    #: Whether it takes all other columns too. They arrive named "feature:<name>".
    uses_features: ClassVar[bool] = False
    #: Whether the pipeline should read the `label` role as classes or numbers (see targets.py),
    #: stratify by it and add it to each batch as `label`.
    has_target: ClassVar[bool] = False
    #: Rows per call of `encode`.
    encode_batch_size: ClassVar[int] = 4096

    #: The config keys that only `collate` reads, so that changing them encodes nothing again.
    #: A subclass does not inherit this, as its `encode` may read them.
    collate_settings: ClassVar[tuple[str, ...]] = ()

    #: The model's folder, for preprocessors that read a tokenizer or other settings from it.
    folder: Path | None = None
    #: Whether the rows are to be predicted, and so have no answers.
    predicting = False
    #: What `survey` and `fit` returned. JSON only: it is stored in checkpoints and given to the
    #: Task's constructor.
    stats: Stats

    def readers(self) -> dict[str, Reader]:
        """Its own file formats, by suffix. That for .txt also reads unknown suffixes."""
        return {}

    def cache_key(self) -> object:
        """What `survey` and `encode` depend on, beside the config section and the code."""
        plain = (str, int, float, list, tuple, dict, type(None))
        return {k: v for k, v in vars(self).items() if isinstance(v, plain) and k != "stats"}

    def survey(self, rows: pa.Table) -> Stats:
        """The form of the data, such as which columns hold numbers. Cells are strings."""
        return {}

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        """Columns with an entry for each row: arrays [rows] or [rows, size], or lists of lists.

        Some names have a meaning to the pipeline:
          reason  why a row cannot be used, else None. Give it placeholders in the other columns.
          loss_terms   how many terms the loss averages over in this row, such as tokens. Default: 1.
          key     uint64, equal for duplicates. Default: a hash of the input cells.
          cut     true where the model is given only a part of the row. The commands count these.
          stratum a whole number to stratify by and balance over, where there is no target.
        """
        raise NotImplementedError

    def ties(self, rows: Rows) -> tuple[dict[str, np.ndarray], list[str]]:
        """Numbers that are equal for rows which must stay in one split, and warnings.

        Each is named after what such rows share, as "an image", or is "copies" for near-duplicates.
        """
        return {}, []

    def fit(self, train: Rows) -> Stats:
        """Statistics of the training split, such as means."""
        return {}

    def loss_terms(self, examples: Examples, splits: np.ndarray) -> np.ndarray | None:
        """The `loss_terms` column, unless it depends on the splits. A row with 0 is in no batch."""
        return examples.column("loss_terms").to_numpy() if "loss_terms" in examples else None

    def count_truncated(self, rows: Rows) -> int:
        """How many of the rows the model sees only a part of, when it scores or predicts."""
        return (
            int(rows.array("truncated").sum()) if "truncated" in rows.examples and len(rows) else 0
        )

    def collate(self, rows: Rows) -> dict[str, Any]:
        """One batch of tensors. Augment only if `rows.training`, drawing from `rows.random`."""
        raise NotImplementedError

    def describe(self, train: Rows) -> tuple[dict[str, Any], list[str]]:
        """Facts and warnings for the data report."""
        return {}, []

    def pictures(self, batch: Any) -> Iterator[dict[str, Any]]:
        """For the reports, an image of each row. They may take only the first few."""
        return iter(())

    def save(self, folder: Path) -> None:
        """Puts what the libraries need to prepare inputs, such as a tokenizer, into an export."""
