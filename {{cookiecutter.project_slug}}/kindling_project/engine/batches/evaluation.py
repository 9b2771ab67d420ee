"""Cuts rows into the batches in which they are scored or predicted.

These batches depend on the rows alone, and each goes whole to one process. So a row has the same
neighbours, and in half precision the same rounding, on any number of devices.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DistributedSampler

from ..preprocessing.mapping import MapPreprocessor
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Examples
from .batch import Shard

#: A batch holds at most this many tokens, bytes of input and rows of text.
MAX_TOKENS = 8192
MAX_BYTES = 8 << 20
MAX_TEXTS = 1024
#: A token that gets logits for a whole vocabulary needs the memory of this many more tokens.
LOGITS_COST = 3
#: These columns only describe the tokens of `input_ids`.
NO_TOKENS = ("token_type_ids", "position_ids", "word_ids")


def cut_into_batches(
    examples: Examples,
    rows: np.ndarray,
    preprocessor: Preprocessor,
    collate: Callable[[np.ndarray], object],
    batch_size: int,
    generates: bool = False,
) -> list[np.ndarray]:
    """Returns each batch as positions in `rows`. This is `data.eval_batch_size=auto`.

    Texts are sorted by length, and fill a batch up to MAX_TOKENS. Other rows keep their order, and
    a batch has no more than `batch_size` of them. That also holds if the model `generates` text.
    """
    if not len(rows):
        return []
    sample = rows[: min(8, batch_size)]
    batch = collate(sample)
    tensors = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    size = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))
    most_rows = MAX_BYTES * len(sample) // max(1, size)

    lengths = token_counts(examples)
    if lengths is None:
        tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if isinstance(tokens, Tensor):
            cost = (1 + LOGITS_COST) * tokens.numel()
            most_rows = min(most_rows, MAX_TOKENS * len(sample) // max(1, cost))
        return in_order(len(rows), max(1, min(batch_size, most_rows)))

    costs = lengths = lengths[rows].astype(int)
    if isinstance(preprocessor, MapPreprocessor):  # Its model may give logits for every token.
        costs = (1 + LOGITS_COST) * lengths
    elif "loss_terms" in examples:
        costs = lengths + LOGITS_COST * examples.column("loss_terms").to_numpy()[rows].astype(int)
    # Equal inputs come to lie side by side, so that text is generated for them only once.
    keys = examples.column("key").to_numpy()[rows] if "key" in examples else rows
    order = np.lexsort((keys, -lengths))
    most_rows = max(1, min(most_rows, batch_size if generates else MAX_TEXTS))
    return list(_filled(order, costs[order], most_rows))


def in_order(count: int, batch_size: int) -> list[np.ndarray]:
    return np.split(np.arange(count), range(batch_size, count, batch_size)) if count else []


def token_counts(examples: Examples) -> np.ndarray | None:
    """Counts each row's tokens, with those of further texts, such as its `passage_ids`."""
    lengths = {
        name: pc.list_value_length(examples.column(name)).fill_null(0).to_numpy()
        for name in examples.table.column_names
        if name.endswith("_ids") and name not in NO_TOKENS and _is_list(examples.column(name).type)
    }
    return np.sum(list(lengths.values()), 0) if "input_ids" in lengths else None


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _filled(order: np.ndarray, costs: np.ndarray, most_rows: int) -> Iterator[np.ndarray]:
    """Yields batches that would stay within MAX_TOKENS if padded to their most costly row."""
    start = 0
    while start < len(order):
        widths = np.maximum.accumulate(costs[start : start + most_rows])
        count = max(1, int((widths * np.arange(1, len(widths) + 1) <= MAX_TOKENS).sum()))
        yield order[start : start + count]
        start += count


class EvaluationPlan(DistributedSampler):
    """Deals whole batches to the ranks in turn. In the last round, a rank may get a filler."""

    def __init__(
        self, batches: list[np.ndarray], loss_terms: np.ndarray | None, rank: int, world_size: int
    ) -> None:
        dataset: Any = batches  # The base class only takes its length.
        super().__init__(dataset, world_size, rank, shuffle=False)
        self.batches = batches
        self.loss_terms = loss_terms

    def __len__(self) -> int:
        return math.ceil(len(self.batches) / self.num_replicas)

    def __iter__(self) -> Iterator[Shard]:  # type: ignore[override]
        for number in range(self.rank, len(self) * self.num_replicas, self.num_replicas):
            is_filler = number >= len(self.batches)
            batch = self.batches[-1][:1] if is_filler else self.batches[number]
            terms = np.ones(len(batch)) if self.loss_terms is None else self.loss_terms[batch]
            shard = Shard(batch, terms, (0, 0, number, 1), part=0, parts=1)
            shard.is_filler = is_filler
            yield shard
