"""Deals with rows that have more tokens than `max_length`."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from transformers import PreTrainedTokenizerBase

from ..sources.cells import with_column

PART = re.compile(r"(.*) \(part (\d+) of (\d+)\)", re.DOTALL)
#: A part leaves this much room for the start and end tokens, and for other tokens at its edges.
MARGIN = 4


@dataclass
class ContinueTexts:
    """Cuts each long `text` into rows, whose ids end as in "12 (part 2 of 5)"."""

    tokenizer: PreTrainedTokenizerBase = field(repr=False)
    #: The tokenizer's folder stands for it in the cache's key.
    folder: str
    max_length: int

    def __call__(self, rows: pa.Table) -> pa.Table:
        if "text" not in rows.column_names or {"messages", "response"} & {*rows.column_names}:
            return rows
        room = max(1, self.max_length - MARGIN)
        may_be_long = pc.greater(pc.binary_length(rows["text"]), room).fill_null(False)
        numbers = np.flatnonzero(pc.and_(may_be_long, rows["reason"].is_null()).to_numpy(False))
        if not len(numbers):
            return rows
        parts = [[text] for text in rows["text"].to_pylist()]
        texts = [parts[number][0] for number in numbers]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
        for number, text, offsets in zip(numbers, texts, encoded["offset_mapping"], strict=True):
            parts[number] = _cut(text, [start for start, _ in offsets], room)
        ids = [
            name if len(own) == 1 else f"{name} (part {number + 1} of {len(own)})"
            for name, own in zip(rows["row"].to_pylist(), parts, strict=True)
            for number in range(len(own))
        ]
        rows = rows.take(np.repeat(np.arange(len(rows)), list(map(len, parts))))
        rows = with_column(rows, "text", pa.array([p for own in parts for p in own], pa.string()))
        return with_column(rows, "row", pa.array(ids, pa.string()))


def _cut(text: str, starts: list[int], room: int) -> list[str]:
    """Cuts a text into parts of equal length, each of at most `room` tokens, between words."""
    cuts, token = [0], 0
    while (left := len(starts) - token) > room:
        size = -(-left // -(-left // room))
        ends = range(token + size, token + size // 2, -1)
        between_words = (n for n in ends if re.search(r"\s", text[starts[n] - 1 : starts[n] + 1]))
        token = next(between_words, token + size)
        cuts.append(starts[token] - (text[starts[token] - 1] == " "))
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)]


def is_continued(row_id: str) -> bool:
    """Says whether another row goes on with this one's text."""
    part = PART.fullmatch(row_id)
    return bool(part and part[2] != part[3])


def text_numbers(row_ids: list[str]) -> np.ndarray:
    """Returns a number that the parts of one text share. It is -1 for the other rows."""
    parts = map(PART.fullmatch, row_ids)
    hashes = [xxhash.xxh3_64_intdigest(part[1].encode()) >> 1 if part else -1 for part in parts]
    return np.array(hashes, np.int64)


def end_of_whole_turns(is_learnt: np.ndarray, max_length: int) -> int:
    """Returns the end of the last answer that fits whole, or 0 if none does."""
    ends = 1 + np.flatnonzero(is_learnt & ~np.append(is_learnt[1:], False))
    return int(ends[ends <= max_length].max(initial=0))
