"""A text, or a pair of texts, to classes, several labels or a number."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor, nn

from ..data import text
from ..data.rows import Rows
from .supervised import Supervised


class TextPreprocessor(text.Tokenizing):
    roles = ("text", "label")
    optional_roles = ("text_pair",)
    has_target = True

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        roles = [role for role in ("text", "text_pair") if role in rows.column_names]
        texts = [text.cut_cells(rows[role], self.max_length) for role in roles]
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
        batch = text.pack(**{name: rows.lists(name) for name in names})
        return batch | {"picks": batch["starts"]}


class TextClassification(Supervised):
    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        return text.try_packing(model(outputs=self.target.width), self.stats, first_only=True)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(batch)
