"""A tag for each word, such as an entity's type or a part of speech.

A word is represented by its first piece. A text longer than the model's input is cut into windows
that overlap, and each word is tagged in the one where it has context on both sides.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from ..engine.errors import UserError, listing
from ..engine.memory import Trimmer
from ..engine.preprocessing.preprocessor import Stats
from ..engine.preprocessing.rows import Rows, list_column
from ..engine.sources.base import Reader
from ..engine.sources.cells import LIST_MARK, items
from ..engine.sources.decoding import given_names
from ..engine.text import conll, tokenizing
from ..engine.text.packing import pack, packed_positions, try_packing
from .base import Outputs, Task
from .metrics import hit_rates

RAW_WORD = re.compile(
    r"https?://\S+|[\u3040-\u9fff]|[@#]?[^\W\u3040-\u9fff]+(?:['\u2019.-]\w+)*|\S"
)
SPAN = pa.struct(
    {"label": pa.string(), "start": pa.int64(), "end": pa.int64(), "text": pa.string()}
)
MAX_TAGS = 5000
#: A long text is tokenized this many words at a time, and scored this many windows at a time.
WORDS_AT_ONCE, WINDOWS_AT_ONCE = 20_000, 64


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each entity's type, first word and last word, by the rules of conlleval and seqeval.

    A tag with no B-, I-, E- or S- before it, such as NOUN, is an entity of one word.
    """
    start, current = 0, None
    for number, tag in enumerate([*tags, "O"]):
        prefix, kind = (tag[0], tag[2:]) if re.match("[BIESLU]-", tag) else ("S", tag)
        if current and (prefix in "BSU" or kind != current):
            yield current, start, number - 1
            current = None
        if tag != "O" and not current:
            start, current = number, kind
        if current and prefix in "ESLU":
            yield current, start, number
            current = None


def _entity_counts(outputs: Outputs) -> list[Counter[str]]:
    """By type, the entities that were found rightly, all that were found, and the true ones."""
    found, truth = (
        {(*entity, row) for row, tags in enumerate(outputs[name]) for entity in entities(tags)}
        for name in ("found", "truth")
    )
    return [Counter(entity[0] for entity in group) for group in (found & truth, found, truth)]


def _is_list(cell: str | None) -> bool:
    return cell is not None and (LIST_MARK in cell or items(cell) != [cell])


def _members(cell: str | None) -> list[str]:
    return items(cell) if _is_list(cell) else (cell or "").split()


def _tags(cell: str | None, names: dict[str, str]) -> list[str]:
    return [names.get(tag, tag.strip()) for tag in _members(cell)]


def _word_bounds(cell: str, raw: bool) -> tuple[str, np.ndarray]:
    """The text that positions count in, and each word's start and end as [words, 2]."""
    if raw and not _is_list(cell):
        spans = (place for match in RAW_WORD.finditer(cell) for place in match.span())
        return cell, np.fromiter(spans, np.int32).reshape(-1, 2)
    words = _members(cell)
    lengths = np.array(list(map(len, words)), np.int32)
    ends = (lengths + 1).cumsum(dtype=np.int32) - 1
    return " ".join(words), np.stack([ends - lengths, ends], 1)


class WordPreprocessor(tokenizing.Tokenizing):
    """`tag_names` are for tags that are indices."""

    roles = ("text", "label")

    def __init__(self, name: Path, max_length: int, tag_names: Any = None) -> None:
        super().__init__(name, max_length)
        self.tag_names = tag_names
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        inner = np.flatnonzero(np.equal(marked["special_tokens_mask"], 0))
        self.before = marked["input_ids"][: inner[0]]
        self.after = marked["input_ids"][inner[-1] + 1 :]

    def readers(self) -> dict[str, Reader]:
        suffixes = conll.SUFFIXES if self.predicting else (*conll.SUFFIXES, ".txt")
        return dict.fromkeys(suffixes, conll.read_tagged)

    def survey(self, rows: pa.Table) -> Stats:
        names = {str(index): name for index, name in enumerate(given_names(self.tag_names or []))}
        tags = sorted({tag for cell in rows["label"] for tag in _tags(cell.as_py(), names)})
        if not 2 <= len(tags) <= MAX_TAGS:
            raise UserError(
                f"There are {len(tags):,} tags ({listing(tags)}). Check data.columns.label."
            )
        if all(map(str.isdecimal, tags)):
            raise UserError(
                "The tags are numbers. Name them, as in data.label_names=[O,B-PER,I-PER]."
            )
        return super().survey(rows) | {"labels": tags, "tag_names": names}

    def _tokenize(self, texts: list[list[str]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each list of words its pieces, and the place of each word's first piece."""
        # Joined by spaces, so that raw text gets the pieces that the training words had.
        encoded = self.tokenizer(
            list(map(" ".join, texts)), add_special_tokens=False, return_offsets_mapping=True
        )
        found = zip(texts, encoded["input_ids"], encoded["offset_mapping"], strict=True)
        for words, pieces, offsets in found:
            starts = np.cumsum([0, *(len(word) + 1 for word in words)])[:-1]
            firsts = np.searchsorted([end for _, end in offsets], starts, side="right")
            yield np.array(pieces, np.int32), firsts

    def _continue(
        self, source: str, bounds: np.ndarray, pieces: np.ndarray, firsts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Adds the words after a text's first WORDS_AT_ONCE."""
        all_pieces, all_firsts, count = [pieces], [firsts], len(pieces)
        for start in range(WORDS_AT_ONCE, len(bounds), WORDS_AT_ONCE):
            # The word before them comes along, as a text's first word may get other pieces.
            spans = bounds[start - 1 : start + WORDS_AT_ONCE].tolist()
            [(pieces, firsts)] = self._tokenize([[source[a:b] for a, b in spans]])
            all_pieces.append(pieces[firsts[1] :])
            all_firsts.append(firsts[1:] - firsts[1] + count)
            count += len(all_pieces[-1])
        return np.concatenate(all_pieces), np.concatenate(all_firsts).clip(0, max(0, count - 1))

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        texts = [_word_bounds(cell, self.predicting) for cell in rows["text"].to_pylist()]
        heads = [[text[a:b] for a, b in bounds[:WORDS_AT_ONCE].tolist()] for text, bounds in texts]
        pairs = zip(texts, self._tokenize(heads), strict=True)
        tokenized = [self._continue(*text, *head) for text, head in pairs]
        counts = [len(bounds) for _, bounds in texts]
        reasons = [None if count else "missing text" for count in counts]
        columns = {
            "input_ids": list_column(
                [ids if len(ids) else np.zeros(1, np.int32) for ids, _ in tokenized]
            ),
            "firsts": list_column([firsts.astype(np.int32) for _, firsts in tokenized]),
            "loss_terms": np.array(counts),
            "truncated": np.zeros(len(rows), bool),
            "reason": reasons,
        }
        if self.predicting:
            flat = list_column([bounds.ravel() for _, bounds in texts])
            return columns | {"source": [source for source, _ in texts], "bounds": flat}
        index = {tag: number for number, tag in enumerate(self.stats["labels"])}
        tagged = [_tags(cell, self.stats["tag_names"]) for cell in rows["label"].to_pylist()]
        for row, (count, tags) in enumerate(zip(counts, tagged, strict=True)):
            if count != len(tags):
                reasons[row] = f"words and tags differ in number: {count} and {len(tags)}"
            elif unknown := set(tags) - index.keys():
                reasons[row] = f"tag is not one of the model's: {listing(unknown)}"
        return columns | {"tags": list_column([[index.get(t, 0) for t in ts] for ts in tagged])}

    def collate(self, rows: Rows) -> dict[str, Any]:
        room = self.max_length - len(self.before) - len(self.after)
        windows, places = [], []
        for pieces, firsts in zip(rows.lists("input_ids"), rows.lists("firsts"), strict=True):
            margin = 0 if len(pieces) <= room else room // 8
            for core in range(0, len(pieces), room - 2 * margin):
                start, end = max(0, core - margin), core + room - 2 * margin
                windows.append(np.array([*self.before, *pieces[start : end + margin], *self.after]))
                own = firsts[slice(*np.searchsorted(firsts, [core, end]))]
                places.append(own - start + len(self.before))
        parts = []
        size = len(windows) if rows.training else max(WINDOWS_AT_ONCE, len(rows))
        for start in range(0, len(windows), size):
            part = pack(input_ids=windows[start : start + size])
            parts.append(
                part | {"label_positions": packed_positions(part, places[start : start + size])}
            )
        batch: dict[str, Any] = {**parts[0], "more": parts[1:]}
        batch["words"] = rows.array("loss_terms").tolist()
        if self.predicting:
            return batch | {
                "sources": rows.array("source").tolist(),
                "bounds": rows.lists("bounds"),
            }
        return batch | {"labels": torch.from_numpy(np.concatenate(rows.lists("tags"))).long()}


class TokenClassification(Task):
    monitor = "f1"

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        return try_packing(model(outputs=len(self.stats["labels"])), self.stats)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """Logits [words, tags]. Outside training, the windows of long texts come in `more`."""
        if not batch["more"]:
            return self.model(batch)
        logits, trim = [], Trimmer()
        for part in (batch, *batch["more"]):
            logits.append(self.model(part))
            trim()
        return torch.cat(logits)

    def _names(self, indices: Tensor, batch: dict[str, Any]) -> list[list[str]]:
        names = (self.stats["labels"][index] for index in indices.tolist())
        return [list(itertools.islice(names, count)) for count in batch["words"]]

    def step(self, batch: dict[str, Any]) -> Outputs:
        logits, labels = self(batch).float(), batch["labels"]
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        if self.training:
            return {"loss": losses.mean()}
        return {
            "loss": losses.mean(),
            "losses": losses,
            "found": self._names(logits.argmax(1), batch),
            "truth": self._names(labels, batch),
        }

    def score(self, outputs: Outputs) -> dict[str, Any]:
        scores = hit_rates(*(kinds.total() for kinds in _entity_counts(outputs)))
        del scores["count"]
        words = (itertools.chain(*outputs[name]) for name in ("found", "truth"))
        return scores | {"accuracy": np.mean(list(map(str.__eq__, *words)))}

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        hits, found, truth = _entity_counts(outputs)
        return {kind: hit_rates(hits[kind], found[kind], truth[kind]) for kind in found + truth}

    def predict(self, batch: dict[str, Any]) -> Outputs:
        """Spans, by characters of the trimmed text, or of the words joined by spaces."""
        tagged, spans = self._names(self(batch).argmax(1), batch), []
        for tags, source, bounds in zip(tagged, batch["sources"], batch["bounds"], strict=True):
            found = [
                (kind, int(bounds[2 * a]), int(bounds[2 * b + 1])) for kind, a, b in entities(tags)
            ]
            spans.append([(kind, start, end, source[start:end]) for kind, start, end in found])
        return {"prediction": pa.array(spans, pa.list_(SPAN))}

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Tensor]:
        return preprocessor.example(rows, length)
