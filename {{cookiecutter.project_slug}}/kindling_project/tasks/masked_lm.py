"""Guessing hidden tokens, to adapt an encoder to a domain's language."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from ..engine.errors import UserError
from ..engine.preprocessing.rows import Rows, list_column
from ..engine.sources.base import Reader
from ..engine.text import tokenizing
from ..engine.text.packing import pack, packed_positions, try_packing
from ..engine.text.passages import passage_readers
from .base import Outputs, Task
from .metrics import perplexity


class MaskingPreprocessor(tokenizing.Tokenizing):
    """Hides `share` of each text's tokens: anew in each epoch, and always alike in evaluation.

    Of those, 80% become the mask token, 10% a random token, and 10% stay (Devlin et al., 2019).
    """

    roles = ("text",)

    def __init__(self, name: Path, max_length: int, share: float) -> None:
        super().__init__(name, max_length)
        if self.tokenizer.mask_token_id is None or not 0 < share <= 1:
            raise UserError("masked_lm needs a model with a mask token, and a share from 0 to 1.")
        self.share, self.mask_id = share, self.tokenizer.mask_token_id
        self.ordinary = np.ones(len(self.tokenizer), bool)
        self.ordinary[self.tokenizer.all_special_ids] = False

    def readers(self) -> dict[str, Reader]:
        return {} if self.predicting else passage_readers(self.max_length)

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        texts = tokenizing.cut_cells(rows["text"], self.max_length)
        encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length)
        tokens = encoded["input_ids"]
        counts = np.array([self.ordinary[ids].sum() for ids in tokens])
        return {
            "input_ids": list_column([ids or [0] for ids in tokens]),
            "loss_terms": (counts * self.share).round().clip(1).astype(int),
            "truncated": tokenizing.were_truncated(encoded, self.max_length),
            "reason": [None if n or self.predicting else "no known tokens" for n in counts],
        }

    def collate(self, rows: Rows) -> dict[str, Any]:
        sequences = rows.lists("input_ids")
        batch = pack(input_ids=sequences)
        tokens = batch["input_ids"].view(-1)
        if self.predicting:
            masks = [np.flatnonzero(sequence == self.mask_id) for sequence in sequences]
            return batch | {"label_positions": packed_positions(batch, masks)}
        seeds = rows.seeds if rows.training else rows.array("key").tolist()
        places, draws = [], []
        for sequence, count, seed in zip(sequences, rows.array("loss_terms"), seeds, strict=True):
            generator = np.random.default_rng(seed)
            places.append(generator.permutation(np.flatnonzero(self.ordinary[sequence]))[:count])
            draws.append(generator.random((count, 2)))
        label_positions = packed_positions(batch, places)
        fate, other = torch.from_numpy(np.concatenate(draws)).T
        labels = tokens[label_positions]
        unmasked = torch.where(fate < 0.9, (other * len(self.ordinary)).long(), labels)
        tokens[label_positions] = torch.where(fate < 0.8, self.mask_id, unmasked)
        return batch | {"label_positions": label_positions, "labels": labels}


class MaskedLM(Task):
    has_onnx = False

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        return try_packing(model(), self.stats)

    def step(self, batch: dict[str, Tensor]) -> Outputs:
        logits = self.model(batch).float()
        losses = nn.functional.cross_entropy(logits, batch["labels"], reduction="none")
        return {"loss": losses.mean(), "losses": losses}

    def score(self, outputs: Outputs) -> dict[str, Any]:
        return {"perplexity": perplexity(outputs["loss"])}

    def predict(self, batch: dict[str, Tensor]) -> Outputs:
        """The likeliest token for each mask token in the text."""
        model: Any = self.model
        if not hasattr(self, "tokenizer"):
            self.tokenizer = tokenizing.load_tokenizer(model.folder)
        guesses: list[list[str]] = [[] for _ in batch["starts"]]
        owners = batch["segments"].flatten()[batch["label_positions"]].tolist()
        for owner, token in zip(owners, model(batch).argmax(1) if owners else [], strict=True):
            guesses[owner].append(self.tokenizer.decode([int(token)]).strip())
        return {"prediction": pa.array(guesses, pa.list_(pa.string()))}

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Tensor]:
        return preprocessor.example(rows, length)
