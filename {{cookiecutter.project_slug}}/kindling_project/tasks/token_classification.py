"""Gives each word a tag, such as an entity's type or a part of speech.

A word is represented by its first token. A text that is longer than the model's input is cut into
overlapping windows, and each word is tagged in the window where it has context on both sides.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from ..engine import Columns, Outputs, Rows, text
from .base import Task

SPAN = pa.struct(
    {"label": pa.string(), "start": pa.int64(), "end": pa.int64(), "text": pa.string()}
)
#: Outside training, the model gets at most this many windows of long texts at a time.
WINDOWS_AT_ONCE = 64


class WordPreprocessor(text.TaggedWords):
    def __init__(
        self, name: Path, max_length: int, tag_names: list[str] | str | None = None
    ) -> None:
        super().__init__(name, max_length, tag_names)
        # Each window needs the special tokens that go before and after a text.
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        inner = np.flatnonzero(np.equal(marked["special_tokens_mask"], 0))
        self.before = marked["input_ids"][: inner[0]]
        self.after = marked["input_ids"][inner[-1] + 1 :]

    def tokenize(self, texts: list[list[str]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each text's tokens, and the position of each word's first token among them."""
        # The words are joined by spaces, so that raw text gets the same tokens in prediction.
        joined = [" ".join(words) for words in texts]
        encoded = self.tokenizer(joined, add_special_tokens=False, return_offsets_mapping=True)
        results = zip(texts, encoded["input_ids"], encoded["offset_mapping"], strict=True)
        for words, tokens, offsets in results:
            first_characters = np.cumsum([0, *(len(word) + 1 for word in words)])[:-1]
            token_ends = [end for _, end in offsets]
            yield np.array(tokens, np.int32), np.searchsorted(token_ends, first_characters, "right")

    def windows(self, rows: Rows) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Returns each window's tokens, and the positions in it of the words that it tags."""
        room = self.max_length - len(self.before) - len(self.after)
        windows, positions = [], []
        for tokens, starts in zip(rows.lists("input_ids"), rows.lists("word_starts"), strict=True):
            margin = 0 if len(tokens) <= room else room // 8
            stride = room - 2 * margin
            for first in range(0, len(tokens), stride):
                begin = max(0, first - margin)
                inside = tokens[begin : first + stride + margin]
                windows.append(np.array([*self.before, *inside, *self.after]))
                tagged = starts[slice(*np.searchsorted(starts, [first, first + stride]))]
                positions.append(tagged - begin + len(self.before))
        return windows, positions

    def collate(self, rows: Rows) -> Columns:
        """`parts` holds one packed batch, or several where long texts have many windows."""
        windows, positions = self.windows(rows)
        size = len(windows) if rows.training else max(WINDOWS_AT_ONCE, len(rows))
        parts = []
        for start in range(0, len(windows), size):
            part = text.pack(input_ids=windows[start : start + size])
            part["label_positions"] = text.packed_positions(part, positions[start : start + size])
            parts.append(part)
        batch = {"parts": parts, "word_counts": rows.array("loss_terms").tolist()}
        if rows.predicting:
            return batch | {"sources": rows.values("source"), "bounds": rows.lists("bounds")}
        return batch | {"labels": torch.from_numpy(np.concatenate(rows.lists("tags"))).long()}


class TokenClassification(Task):
    monitor = "f1"

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        return text.enable_packing(model(outputs=len(self.stats["labels"])), self.stats)

    def forward(self, batch: Columns) -> Tensor:
        """Returns logits of shape [words, tags]."""
        return text.forward_in_parts(self.model, batch["parts"])

    def tag_names(self, indices: Tensor, batch: Columns) -> list[list[str]]:
        """Turns the tags of all words into a list of names for each row."""
        names = (self.stats["labels"][index] for index in indices.tolist())
        return [list(itertools.islice(names, count)) for count in batch["word_counts"]]

    def step(self, batch: Columns) -> Outputs:
        logits, labels = self(batch).float(), batch["labels"]
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        if self.training:
            return {"loss": losses.mean()}
        return {
            "loss": losses.mean(),
            "losses": losses,
            "found": self.tag_names(logits.argmax(1), batch),
            "truth": self.tag_names(labels, batch),
        }

    def score(self, outputs: Outputs) -> dict[str, float]:
        """F1, precision and recall count whole entities, and accuracy counts words."""
        scores = text.hit_rates(*(counts.total() for counts in count_entities(outputs)))
        del scores["count"]
        found, truth = itertools.chain(*outputs["found"]), itertools.chain(*outputs["truth"])
        correct = [ours == theirs for ours, theirs in zip(found, truth, strict=True)]
        return scores | {"accuracy": float(np.mean(correct))}

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        hits, found, truth = count_entities(outputs)
        return {
            kind: text.hit_rates(hits[kind], found[kind], truth[kind]) for kind in found + truth
        }

    def predict(self, batch: Columns) -> Outputs:
        """Gives spans of characters in the trimmed text, or in the words joined by spaces."""
        tagged = self.tag_names(self(batch).argmax(1), batch)
        rows = []
        for tags, source, bounds in zip(tagged, batch["sources"], batch["bounds"], strict=True):
            spans = []
            for kind, first_word, last_word in text.entities(tags):
                start, end = int(bounds[2 * first_word]), int(bounds[2 * last_word + 1])
                spans.append((kind, start, end, source[start:end]))
            rows.append(spans)
        return {"prediction": pa.array(rows, pa.list_(SPAN))}

    def example(self, preprocessor: text.Tokenizing, rows: int, length: int) -> dict[str, Tensor]:
        return preprocessor.example(rows, length)


def count_entities(outputs: Outputs) -> list[Counter[str]]:
    """Counts by type the entities that were found correctly, all found ones, and the true ones."""

    def entities(rows: list[list[str]]) -> set[tuple[str, int, int, int]]:
        return {(*entity, row) for row, tags in enumerate(rows) for entity in text.entities(tags)}

    found, truth = entities(outputs["found"]), entities(outputs["truth"])
    return [Counter(entity[0] for entity in group) for group in (found & truth, found, truth)]
