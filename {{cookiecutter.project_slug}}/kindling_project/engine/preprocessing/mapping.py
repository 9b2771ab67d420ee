"""A Preprocessor that is made of a batched `map` function and a collator, as in Hugging Face."""

import inspect
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
from datasets.fingerprint import Hasher
from torch import Tensor

from ..errors import UserError
from ..fingerprints import code_state
from ..seeding import seed_globals, seed_of
from ..sources.base import Request
from .preprocessor import Preprocessor
from .rows import Columns, Rows

#: transformers' losses skip the labels that have this value.
IGNORED_LABEL = -100
#: These roles are always read as text, even if a cell looks like a number.
TEXT_ROLES = ("text", "text_pair", "prompt", "response")
#: The engine adds these columns to the encoded rows.
ENGINE_COLUMNS = ("index", "key", "answer", "reason")


class MapPreprocessor(Preprocessor):
    """`function` is what `Dataset.map(function, batched=True)` takes, and `collator` is what a
    DataLoader takes as its `collate_fn`. A subclass names the columns in `roles`.

    If `label` is among the roles, the engine finds the classes, and each batch gets `labels`. Any
    other column reaches the function with the type that it has in its source.
    """

    encode_batch_size = 1000
    label_key = "labels"

    def __init__(
        self,
        function: Callable[[Columns], Columns],
        collator: Callable[[list[Columns]], Columns],
    ) -> None:
        self.function = function
        self.collator = collator
        self.has_target = "label" in self.roles
        # This is taken now, because a tokenizer changes its own settings when it is called.
        self.function_state = _function_state(function)

    def adjust_request(self, request: Request) -> Request:
        roles = (*self.roles, *self.optional_roles)
        native = tuple(role for role in roles if role not in (*TEXT_ROLES, "label"))
        return replace(request, native_roles=native)

    def encode(self, rows: pa.Table) -> Columns:
        roles = [role for role in (*self.roles, *self.optional_roles) if role in rows.column_names]
        columns = {}
        for name, values in self.function(rows.select(roles).to_pydict()).items():
            is_array = isinstance(values, Tensor | np.ndarray)
            column = pa.array(values.tolist() if is_array else values)
            if len(column) != len(rows):
                raise UserError(
                    f"The preprocessor's function returned {len(column):,} rows for {len(rows):,}. "
                    "It must return one for each, so that every row has a split and a prediction."
                )
            if name in ENGINE_COLUMNS:
                raise UserError(f"The preprocessor's function may not return the column {name!r}.")
            if name != "label" and not _holds_text(column.type):  # A collator takes only numbers.
                columns[name] = column
        return columns

    def encode_for_prediction(self, rows: pa.Table) -> Columns:
        try:
            return self.encode(rows)
        except KeyError as error:
            if error.args[0] not in self.answer_roles:
                raise
            raise UserError(
                f"The preprocessor's function reads {error}, which the rows to predict on lack. "
                "Let it skip that column when it is absent."
            ) from error

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        tokenizer = getattr(self.collator, "tokenizer", None)
        if tokenizer is None or "input_ids" not in rows.examples:
            return super().show(source, rows)
        texts = tokenizer.batch_decode(rows.values("input_ids"), skip_special_tokens=True)
        return [{"text": text} for text in texts]

    def collate(self, rows: Rows) -> Columns:
        """Calls the collator. The batch seeds it, since it may mask tokens at random."""
        hidden = (*ENGINE_COLUMNS, "label")
        names = [name for name in rows.examples.table.column_names if name not in hidden]
        columns = [_python_values(rows, name) for name in names]
        features = [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
        seed_globals(seed_of(*rows.seed))
        return dict(self.collator(features))


def count_loss_terms(batch: Columns) -> np.ndarray | None:
    """Counts each row's labelled tokens, if the batch has a label for each token."""
    labels, tokens = batch.get("labels"), batch.get("input_ids")
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
        return None
    counted = labels != IGNORED_LABEL
    # Labels that copy the input are for a causal model, which cannot predict the first token.
    same_shape = isinstance(tokens, Tensor) and tokens.shape == labels.shape
    if tokens is not None and same_shape and (labels == tokens)[counted].all():
        counted = counted[:, 1:]
    return counted.sum(1).numpy()


def take_rows(batch: Columns, places: np.ndarray, count: int) -> Columns:
    """Returns the rows at `places` of a batch that has `count` rows."""
    for name, values in batch.items():
        if not isinstance(values, Tensor) or values.shape[:1] != (count,):
            raise UserError(
                f"The collator's output {name!r} is not a tensor with one entry for each row, so a "
                "batch cannot be sharded among devices or micro-batches. Use a collator that pads."
            )
    return {name: values[places] for name, values in batch.items()}


def _function_state(function: Callable[..., object]) -> list[str]:
    """Hashes the function's code, and the objects that it uses, such as a tokenizer."""
    used: object = function
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        used = {**variables.globals, **variables.nonlocals}
    return [code_state(function), Hasher.hash(used)]


def _holds_text(kind: pa.DataType) -> bool:
    return _holds_text(kind.value_type) if pa.types.is_list(kind) else pa.types.is_string(kind)


def _python_values(rows: Rows, name: str) -> list[object]:
    kind = rows.examples.column(name).type
    if pa.types.is_list(kind) and pa.types.is_integer(kind.value_type):
        return [values.tolist() for values in rows.lists(name)]  # This is the quicker way.
    return rows.values(name)
