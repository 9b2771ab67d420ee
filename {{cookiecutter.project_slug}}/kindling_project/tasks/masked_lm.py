"""Learns to guess hidden tokens, which adapts an encoder to the language of a domain."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ..engine import Columns, Outputs, Reader, Rows, UserError, text
from .base import Task


class MaskingPreprocessor(text.Tokenizing):
    """Hides the fraction `share` of each text's tokens.

    Of those, 80% become the mask token, 10% a random token, and 10% stay (Devlin et al., 2019).
    Training draws new masks in each epoch. In evaluation, a text always gets the same mask.
    """

    roles = ("text",)

    def __init__(self, name: Path, max_length: int, share: float) -> None:
        super().__init__(name, max_length)
        if self.tokenizer.mask_token_id is None or not 0 < share <= 1:
            raise UserError("masked_lm needs a model with a mask token, and a share from 0 to 1.")
        self.share = share
        self.mask_id = self.tokenizer.mask_token_id
        self.may_hide = np.ones(len(self.tokenizer), bool)
        self.may_hide[self.tokenizer.all_special_ids] = False

    def readers(self) -> dict[str, Reader]:
        return text.passage_readers(self.max_length)

    def encode_for_prediction(self, rows: pa.Table) -> Columns:
        columns = self.encode(rows)
        del columns["reason"]  # A text of nothing but mask tokens can still be filled in.
        return columns

    def encode(self, rows: pa.Table) -> Columns:
        texts = self.texts(rows["text"])
        encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length)
        tokens = encoded["input_ids"]
        counts = np.array([self.may_hide[ids].sum() for ids in tokens])
        return {
            "input_ids": text.list_column([ids or [0] for ids in tokens]),
            "loss_terms": (counts * self.share).round().clip(1).astype(int),
            "truncated": self.were_truncated(encoded),
            "reason": [None if count else "no known tokens" for count in counts],
        }

    def collate(self, rows: Rows) -> Columns:
        sequences = rows.lists("input_ids")
        batch = text.pack(input_ids=sequences)
        if rows.predicting:
            masks = [np.flatnonzero(sequence == self.mask_id) for sequence in sequences]
            return batch | {"label_positions": text.packed_positions(batch, masks)}

        seeds = rows.seeds if rows.training else rows.array("key").tolist()
        hidden, draws = [], []
        for sequence, count, seed in zip(sequences, rows.array("loss_terms"), seeds, strict=True):
            generator = np.random.default_rng(seed)
            hidden.append(generator.permutation(np.flatnonzero(self.may_hide[sequence]))[:count])
            draws.append(generator.random((count, 2)))
        positions = text.packed_positions(batch, hidden)
        action, random_token = torch.from_numpy(np.concatenate(draws)).T
        tokens = batch["input_ids"].view(-1)
        labels = tokens[positions]
        unmasked = torch.where(action < 0.9, (random_token * len(self.may_hide)).long(), labels)
        tokens[positions] = torch.where(action < 0.8, self.mask_id, unmasked)
        return batch | {"label_positions": positions, "labels": labels}


class MaskedLM(Task):
    has_onnx = False

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        return text.enable_packing(model(), self.stats)

    def step(self, batch: dict[str, Tensor]) -> Outputs:
        logits = self.model(batch).float()
        losses = nn.functional.cross_entropy(logits, batch["labels"], reduction="none")
        return {"loss": losses.mean(), "losses": losses}

    def score(self, outputs: Outputs) -> dict[str, float]:
        return {"perplexity": text.perplexity(outputs["loss"])}

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return text.load_tokenizer(self.model.folder)

    def predict(self, batch: dict[str, Tensor]) -> Outputs:
        """Gives the likeliest token for each mask token in a text."""
        guesses: list[list[str]] = [[] for _ in batch["starts"]]
        rows = batch["segments"].flatten()[batch["label_positions"]].tolist()
        tokens = self.model(batch).argmax(1).tolist() if rows else []
        for row, token in zip(rows, tokens, strict=True):
            guesses[row].append(self.tokenizer.decode([token]).strip())
        return {"prediction": pa.array(guesses, pa.list_(pa.string()))}

    def example(self, preprocessor: text.Tokenizing, rows: int, length: int) -> dict[str, Tensor]:
        return preprocessor.example(rows, length)
