"""Texts to tokens, by a pretrained model's own tokenizer."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from ..errors import UserError
from ..preprocessing.preprocessor import Preprocessor, Stats
from ..preprocessing.rows import Rows, list_column
from .packing import pack


def load_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"model.name: {folder} has no usable tokenizer: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"model.name: {folder} has no tokenizer. Save the model's tokenizer there.")
    return tokenizer


def length_limit(folder: Path, tokenizer: Any, wanted: int) -> int:
    """`wanted`, or what the model can take if that is less."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config = config if config.is_encoder_decoder else config.get_text_config()
    positions = getattr(config, "max_position_embeddings", wanted)
    return min(wanted, tokenizer.model_max_length, positions - 2 * ("roberta" in config.model_type))


def describe_lengths(rows: Rows, limit: int) -> tuple[dict[str, Any], list[str]]:
    """From the columns `input_ids` and `cut`. Without the latter, a full row counts as cut."""
    lengths = pc.list_value_length(rows.examples.column("input_ids")).to_numpy()[rows.index]
    cut = int((rows.array("truncated") if "truncated" in rows.examples else lengths >= limit).sum())
    median, high = np.quantile(lengths, [0.5, 0.95])
    tokens = {"median": int(median), "95th percentile": int(high), "most": int(lengths.max())}
    warning = f"{cut:,} training rows are cut at {limit} tokens (preprocessor.max_length)."
    return {"tokens": tokens, "truncated_rows": cut}, [warning] if cut else []


def were_truncated(encoded: Any, limit: int) -> np.ndarray:
    """For each text of a tokenizer's truncated batch, whether it lost tokens."""
    cut = np.array([len(tokens) >= limit for tokens in encoded["input_ids"]], bool)
    if encoded.is_fast:  # only these tokenizers can tell a text that fits exactly
        for row in np.flatnonzero(cut).tolist():
            cut[row] = bool(encoded.encodings[row].overflowing)
    return cut


class Tokenizing(Preprocessor):
    """What every text task starts from: the model's tokenizer, and a length that it can take."""

    def __init__(self, name: Path, max_length: int) -> None:
        self.folder, self.tokenizer = name, load_tokenizer(name)
        self.max_length = length_limit(name, self.tokenizer, max_length)

    def survey(self, rows: pa.Table) -> Stats:
        return {"max_length": self.max_length, "vocabulary": len(self.tokenizer)}

    def fit(self, train: Rows) -> Stats:
        """The highest token id shows whether the data uses tokens that the model lacks."""
        names = [name for name in ("input_ids", "targets") if name in train.examples]
        highest = [pc.max(pc.list_flatten(train.examples.column(name))).as_py() for name in names]
        return {"highest_token": max(filter(None, highest), default=0)}

    def describe(self, train: Rows) -> tuple[dict[str, Any], list[str]]:
        return describe_lengths(train, self.max_length)

    def save(self, folder: Path) -> None:
        self.tokenizer.model_max_length = self.max_length
        self.tokenizer.save_pretrained(folder)

    def example(self, rows: int, length: int, pairs: bool = False) -> dict[str, Tensor]:
        """Random tokens, as the tokenizer would give them. The first row is padded."""
        tokens = torch.randint(5, len(self.tokenizer), (rows, min(length, self.max_length)))
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        tokens[0, -1], inputs["attention_mask"][0, -1] = self.tokenizer.pad_token_id or 0, 0
        if pairs and "token_type_ids" in self.tokenizer.model_input_names:
            inputs["token_type_ids"] = torch.randint_like(tokens, 2)
        return inputs


class WholeTexts(Tokenizing):
    """A text, or a pair, for a model that gives one answer for all of it."""

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        roles = [role for role in ("text", "text_pair") if role in rows.column_names]
        texts = [cut_cells(rows[role], self.max_length) for role in roles]
        encoded = self.tokenizer(
            *texts, truncation=True, max_length=self.max_length, return_attention_mask=False
        )
        tokens = encoded["input_ids"]
        columns = {
            "input_ids": list_column([ids or [0] for ids in tokens]),
            "truncated": were_truncated(encoded, self.max_length),
            "reason": [None if ids else "no tokens" for ids in tokens],
        }
        if len(texts) > 1 and "token_type_ids" in encoded:
            columns["token_type_ids"] = list_column(encoded["token_type_ids"], np.int8)
        return columns

    def collate(self, rows: Rows) -> dict[str, Any]:
        names = [name for name in ("input_ids", "token_type_ids") if name in rows.examples]
        batch = pack(**{name: rows.lists(name) for name in names})
        return batch | {"label_positions": batch["starts"]}


def cut_cells(cells: pa.ChunkedArray, max_length: int) -> list[str]:
    """Far more than fits. It spares the tokenizer a cell that holds a whole book."""
    return pc.utf8_slice_codeunits(cells.fill_null(""), 0, 100 * max_length).to_pylist()
