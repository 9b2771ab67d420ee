"""The data half of a task.

    survey(all rows) -> encode(rows), cached -> split -> fit(train) -> collate(batch)

Encoding comes before the split, so that all folds and seeds share one cache. For the same reason,
`encode` may use only the schema that `survey` found, and never a statistic of the data.
"""

import copy
from typing import ClassVar, Self

import pyarrow as pa

from .hooks import PreprocessorHooks
from .rows import Columns, Rows, Stats


class Preprocessor(PreprocessorHooks):
    """Turns rows into batches. A subclass names its `roles`, and writes `encode` and `collate`.

    It holds no weights, and must be cheap to pickle. hooks.py has the optional methods.
    """

    #: The columns that it needs. Each is named after its role, unless `data.columns` renames it.
    roles: ClassVar[tuple[str, ...]] = ()
    #: The columns that it uses if the data has them.
    optional_roles: ClassVar[tuple[str, ...]] = ()
    #: The roles that hold the answer. They are absent when predicting.
    answer_roles: ClassVar[tuple[str, ...]] = ("label",)
    #: If true, the engine reads the `label` role as classes or numbers (see targets.py),
    #: stratifies the splits by it, and adds it to each batch.
    has_target: bool = False

    #: What `survey` and `fit` returned. It must be JSON, since checkpoints store it. The task
    #: gets the same dictionary as `self.stats`.
    stats: Stats

    def survey(self, rows: pa.Table) -> Stats:
        """Infers the schema from all rows, such as which columns hold numbers."""
        return {}

    def encode(self, rows: pa.Table) -> Columns:
        """Encodes a batch of rows. It runs inside `datasets.Dataset.map`, and the result is cached.

        Each returned column has an entry for every row, and is an array of shape [rows] or
        [rows, size], or a list of lists. The engine gives these names a meaning:

          reason      Why the row cannot be used, or None. Give such a row placeholders in the
                      other columns.
          loss_terms  How many terms of the loss the row has, such as tokens. The default is 1.
          truncated   Whether the model sees only a part of the row. The commands count these.
          key         A uint64 that is equal for duplicates. The default is a hash of the inputs.
          stratum     An integer to stratify and balance by, for a task that has no target.
        """
        raise NotImplementedError

    def encode_for_prediction(self, rows: pa.Table) -> Columns:
        """Encodes rows that have no answers. Override it if `encode` needs them."""
        return self.encode(rows)

    def fit(self, train: Rows) -> Stats:
        """Computes statistics of the training split, such as means."""
        return {}

    def collate(self, rows: Rows) -> Columns:
        """Makes one batch of tensors. Augment only if `rows.training`, using `rows.random`."""
        raise NotImplementedError

    def with_stats(self, stats: Stats) -> Self:
        """Returns a copy of this preprocessor that has these statistics."""
        result = copy.copy(self)
        result.stats = stats
        return result
