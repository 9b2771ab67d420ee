"""A text, or a pair of texts, to classes, several labels or a number."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor, nn

from ..data import text
from ..data.preprocessor import Preprocessor, Stats
from ..data.rows import Rows
from .supervised import Supervised


class TextPreprocessor(Preprocessor):
    roles = ("text", "label")
    optional_roles = ("text_pair",)
    has_target = True

    def __init__(self, name: Path, max_length: int) -> None:
        self.folder = name
        self.tokenizer = text.load_tokenizer(name)
        self.max_length = text.length_limit(name, self.tokenizer, max_length)

    def survey(self, rows: pa.Table) -> Stats:
        return {"max_length": self.max_length}

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        # Far more than fits, and it spares the tokenizer a cell that holds a whole book.
        texts = [
            pc.utf8_slice_codeunits(rows[role].fill_null(""), 0, 100 * self.max_length).to_pylist()
            for role in ("text", "text_pair")
            if role in rows.column_names
        ]
        encoded = self.tokenizer(
            *texts, truncation=True, max_length=self.max_length, return_attention_mask=False
        )
        tokens = encoded["input_ids"]
        columns = {
            "input_ids": text.token_column([ids or [0] for ids in tokens]),
            "reason": [None if ids else "no tokens" for ids in tokens],
        }
        if len(texts) > 1 and "token_type_ids" in encoded:
            columns["token_type_ids"] = text.token_column(encoded["token_type_ids"], np.int8)
        return columns

    def collate(self, rows: Rows) -> dict[str, Any]:
        names = [name for name in ("input_ids", "token_type_ids") if name in rows.examples]
        return text.pack(**{name: rows.lists(name) for name in names})

    def describe(self, train: Rows) -> tuple[dict[str, Any], list[str]]:
        lengths = pc.list_value_length(train.examples.column("input_ids")).to_numpy()[train.index]
        return text.describe_lengths(lengths, lengths >= self.max_length, self.max_length)


class TextClassification(Supervised):
    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        network: Any = model(outputs=self.target.width)
        if hasattr(network, "find_offset"):
            network.find_offset(text.probe(self.stats["max_length"]))
        return network

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(batch)
