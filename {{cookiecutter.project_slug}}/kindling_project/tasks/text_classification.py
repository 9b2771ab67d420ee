"""Maps a text, or a pair of texts, to a class, several labels or a number.

supervised.py has the loss and the metrics, and models/text.py has the model.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from torch import Tensor, nn

from ..engine import Columns, Rows, text
from .supervised import Supervised


class TextPreprocessor(text.Tokenizing):
    roles = ("text", "label")
    optional_roles = ("text_pair",)
    has_target = True  # The engine encodes the label, and adds it to each batch as "label".
    layouts = (text.find_class_folders,)

    def encode(self, rows: pa.Table) -> Columns:
        """Tokenizes a batch of rows. This runs once, inside `Dataset.map`, and is cached."""
        roles = [role for role in ("text", "text_pair") if role in rows.column_names]
        texts = [self.texts(rows[role]) for role in roles]
        encoded = self.tokenizer(
            *texts, truncation=True, max_length=self.max_length, return_attention_mask=False
        )
        tokens = encoded["input_ids"]
        columns = {
            "input_ids": text.list_column([ids or [0] for ids in tokens]),
            "truncated": self.were_truncated(encoded),
            "length": self.true_lengths(encoded, *texts),
            "reason": [None if ids else "no tokens" for ids in tokens],  # Such a row is dropped.
        }
        if "text_pair" in roles and "token_type_ids" in encoded:
            columns["token_type_ids"] = text.list_column(encoded["token_type_ids"], np.int8)
        return columns

    def collate(self, rows: Rows) -> Columns:
        """Makes one batch. Packing puts several texts in each row, so there is little padding."""
        names = [name for name in ("input_ids", "token_type_ids") if name in rows.examples]
        batch = text.pack(**{name: rows.lists(name) for name in names})
        batch["label_positions"] = batch["starts"]  # The head reads each text's first token.
        return batch


class TextClassification(Supervised):
    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        classifier = model(outputs=self.target.width)
        return text.enable_packing(classifier, self.stats, first_token_only=True)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(batch)

    def example(self, preprocessor: TextPreprocessor, rows: int, length: int) -> dict[str, Tensor]:
        """Makes up inputs, on which export.py traces and checks the model."""
        return preprocessor.example(rows, length, pairs="text_pair" in self.stats["inputs"])
