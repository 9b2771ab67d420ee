"""Tokenizing, and packing a random batch so that the model computes almost no padding.

Sorting rows by length would save the same work, but it changes which rows share a batch, and that
costs accuracy. Packing leaves the batch as it is.
"""

import heapq
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from ..errors import UserError
from .preprocessor import Preprocessor, Stats
from .rows import Rows, list_column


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
    positions = getattr(config, "max_position_embeddings", wanted)
    return min(wanted, tokenizer.model_max_length, positions - 2 * ("roberta" in config.model_type))


def describe_lengths(rows: Rows, limit: int) -> tuple[dict[str, Any], list[str]]:
    """From the `input_ids` column. A row counts as cut by its `cut` column, or if it is full."""
    lengths = pc.list_value_length(rows.examples.column("input_ids")).to_numpy()[rows.index]
    cut = int((rows.array("cut") if "cut" in rows.examples else lengths >= limit).sum())
    median, high = np.quantile(lengths, [0.5, 0.95])
    tokens = {"median": int(median), "95th percentile": int(high), "most": int(lengths.max())}
    warning = f"{cut:,} training rows are cut at {limit} tokens (preprocessor.max_length)."
    return {"tokens": tokens, "truncated_rows": cut}, [warning] if cut else []


class Tokenizing(Preprocessor):
    """What every text task starts from: the model's tokenizer, and a length that it can take."""

    def __init__(self, name: Path, max_length: int) -> None:
        self.folder, self.tokenizer = name, load_tokenizer(name)
        self.max_length = length_limit(name, self.tokenizer, max_length)

    def survey(self, rows: pa.Table) -> Stats:
        return {"max_length": self.max_length}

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
            "reason": [None if ids else "no tokens" for ids in tokens],
        }
        if len(texts) > 1 and "token_type_ids" in encoded:
            columns["token_type_ids"] = list_column(encoded["token_type_ids"], np.int8)
        return columns

    def collate(self, rows: Rows) -> dict[str, Any]:
        names = [name for name in ("input_ids", "token_type_ids") if name in rows.examples]
        batch = pack(**{name: rows.lists(name) for name in names})
        return batch | {"picks": batch["starts"]}


def cut_cells(cells: pa.ChunkedArray, max_length: int) -> list[str]:
    """Far more than fits. It spares the tokenizer a cell that holds a whole book."""
    return pc.utf8_slice_codeunits(cells.fill_null(""), 0, 100 * max_length).to_pylist()


def pack(**columns: list[np.ndarray]) -> dict[str, Tensor]:
    """Lays sequences end to end in lines that are about as wide as the longest one.

    Each column holds one array for each sequence, and comes back as [lines, width]. With them come
      segments   [lines, width]  the sequence that a slot belongs to, or -1 for padding
      positions  [lines, width]  a slot's place in its sequence
      starts     [sequences]  where each begins in the flattened lines
      real       [sequences, longest]  the attention mask that the padded batch would have
    """
    sizes = [len(sequence) for sequence in next(iter(columns.values()))]
    full = sum(sizes) // max(sizes)
    order = np.argsort(sizes, kind="stable")[::-1].tolist()
    layouts = (
        _deal(sizes, order, n) for n in range(max(1, full - 2), min(full + 1, len(sizes)) + 1)
    )
    # Fewer lines are filled more evenly, but attention costs more in a wide one.
    slots, width, places = min(layouts, key=lambda layout: layout[0] * (1 + layout[1] / 2000))
    starts = np.array([line * width + load for load, line in places])
    real = np.arange(max(sizes)) < np.array(sizes)[:, None]
    segments, positions = real.nonzero()
    taken = starts[segments] + positions
    packed = np.zeros((len(columns) + 2, slots), np.int64)
    packed[0] = -1
    for number, values in enumerate((segments, positions, *map(np.concatenate, columns.values()))):
        packed[number, taken] = values
    names = ("segments", "positions", *columns)
    arrays = dict(zip(names, packed.reshape(len(names), -1, width), strict=True))
    return {k: torch.from_numpy(v) for k, v in (arrays | {"starts": starts, "real": real}).items()}


def _deal(sizes: list[int], order: list[int], lines: int) -> tuple[int, int, list[tuple[int, int]]]:
    """Each to the emptiest line. Gives the slots, the width, and each one's offset and line."""
    loads, places = [(0, line) for line in range(lines)], [(0, 0)] * len(sizes)
    for sequence in order:
        load, line = places[sequence] = loads[0]
        heapq.heapreplace(loads, (load + sizes[sequence], line))
    width = max(loads)[0]
    return lines * width, width, places


def pad(sequences: list[np.ndarray], value: int, left: bool = False) -> tuple[Tensor, Tensor]:
    """The sequences as [sequences, longest], and their attention mask."""
    sizes = np.array([len(sequence) for sequence in sequences])
    real = np.arange(sizes.max())[:: -1 if left else 1] < sizes[:, None]
    padded = np.full(real.shape, value)
    padded[real] = np.concatenate(sequences)
    return torch.from_numpy(padded), torch.from_numpy(real).long()


def slots_of(batch: dict[str, Tensor], places: list[np.ndarray]) -> Tensor:
    """Where the given places within each sequence lie in a packed batch's flattened lines."""
    pairs = zip(batch["starts"].tolist(), places, strict=True)
    return torch.from_numpy(np.concatenate([start + own.astype(int) for start, own in pairs]))


def try_packing(model: Any, stats: Stats, first_only: bool = False) -> Any:
    """Lets a model test itself on a packed batch, at each sequence's first and last token."""
    longest = min(stats["max_length"], 32 if getattr(model, "causal", False) else 160)
    generator = np.random.default_rng(0)
    sizes = [longest, max(1, longest // 2), min(3, longest), 1]
    probe = pack(input_ids=[generator.integers(5, 20, size) for size in sizes])
    probe["picks"] = slots_of(probe, [np.array([0] if first_only else [0, n - 1]) for n in sizes])
    if hasattr(model, "find_offset"):
        model.find_offset(probe, stats["max_length"])
    return model
