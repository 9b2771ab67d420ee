"""Tokenizing, and packing a random batch so that the model computes almost no padding.

Sorting rows by length would save the same work, but it changes which rows share a batch, and that
costs accuracy. Packing leaves the batch as it is.
"""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from transformers import AutoConfig, AutoTokenizer

from ..errors import UserError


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


def token_column(sequences: list[list[int]], dtype: type = np.int32) -> pa.Array:
    offsets = np.cumsum([0, *map(len, sequences)])
    values = np.fromiter(itertools.chain.from_iterable(sequences), dtype, offsets[-1])
    return pa.LargeListArray.from_arrays(offsets, values)


def describe_lengths(
    lengths: np.ndarray, cut: np.ndarray, limit: int
) -> tuple[dict[str, Any], list[str]]:
    median, high = np.quantile(lengths, [0.5, 0.95])
    facts = {
        "tokens": {"median": int(median), "95th percentile": int(high), "most": int(lengths.max())},
        "truncated_rows": int(cut.sum()),
    }
    warning = f"{cut.sum():,} training rows are cut at {limit} tokens (preprocessor.max_length)."
    return facts, [warning] * bool(cut.any())


def pack(**columns: list[np.ndarray]) -> dict[str, torch.Tensor]:
    """Lays sequences end to end in as few lines as fit, each as wide as the longest sequence.

    Each column holds one array for each sequence, and comes back as [lines, width]. With them come
      segments   [lines, width]  the sequence that a slot belongs to, or -1 for padding
      positions  [lines, width]  a slot's place in its sequence
      slots      [sequences, width]  where a sequence's tokens are in the flattened lines
      lengths    [sequences]
    """
    sizes = [len(sequence) for sequence in next(iter(columns.values()))]
    width, free, starts = max(sizes), [], [0] * len(sizes)
    for sequence in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        size = sizes[sequence]
        for line, room in enumerate(free):  # noqa: B007
            if room >= size:
                break
        else:
            line, room = len(free), width
            free.append(width)
        starts[sequence], free[line] = (line + 1) * width - room, room - size
    lengths, places = np.array(sizes), np.arange(width)
    real = places < lengths[:, None]
    slots = np.array(starts)[:, None] + places * real
    taken = slots[real]
    packed = np.zeros((len(columns) + 2, len(free) * width), np.int64)
    packed[0] = -1
    packed[0, taken], packed[1, taken] = real.nonzero()
    for number, sequences in enumerate(columns.values()):
        packed[number + 2, taken] = np.concatenate(sequences)
    arrays = dict(
        zip(
            ("segments", "positions", *columns), packed.reshape(len(packed), -1, width), strict=True
        )
    )
    return {
        k: torch.from_numpy(v) for k, v in (arrays | {"slots": slots, "lengths": lengths}).items()
    }


def probe(max_length: int) -> dict[str, torch.Tensor]:
    """A packed batch to test a model on: long enough to show a sliding attention window."""
    longest = min(max_length, 160)
    generator = np.random.default_rng(0)
    sizes = [longest, longest // 2, longest // 4, 2, 2]
    return pack(input_ids=[generator.integers(5, 20, max(1, size)) for size in sizes])
