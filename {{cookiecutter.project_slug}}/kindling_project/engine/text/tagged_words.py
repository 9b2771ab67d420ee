"""Reads words and their tags, and finds the entities that tags mark."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from ..errors import UserError, listing
from ..memory import Trimmer
from ..preprocessing.rows import Columns, Rows, Stats, list_column
from ..sources.base import Reader, Request
from ..sources.cells import LIST_MARK, items
from ..sources.decoding import given_names
from . import conll
from .tag_forms import RAW_WORD, as_words_and_tags
from .tokenizing import Tokenizing

MAX_TAGS = 5000
#: Matches what is left of a list that was split at its spaces. A lone bracket is a part of speech.
LEFTOVER_TAG = re.compile(r"""^[\[{(]?['"].*\w|^\[\w|\w['"][\]}),]*$|^[\w-]+[,\]]$""")
#: A long text is tokenized this many words at a time.
WORDS_AT_ONCE = 20_000

#: A text's tokens, and the position of each word's first token among them.
Tokenized = tuple[np.ndarray, np.ndarray]


class TaggedWords(Tokenizing):
    """Encodes the roles `text` and `label`, which hold a list of words and a list of tags.

    The cached columns are `input_ids`, `word_starts` and `tags`. For prediction, `source` and
    `bounds` take the place of `tags`, and say where each word lies in the text. A subclass writes
    `tokenize` and `collate`. `tag_names` is for data whose tags are indices.
    """

    roles = ("text", "label")

    def __init__(self, name: Path, max_length: int, tag_names: list[str] | str | None) -> None:
        super().__init__(name, max_length)
        self.tag_names = tag_names

    def tokenize(self, texts: list[list[str]]) -> Iterator[Tokenized]:
        raise NotImplementedError

    def readers(self) -> dict[str, Reader]:
        others: dict[str, Reader] = {".txt": conll.read_txt, ".tsv": conll.read_tsv}
        return dict.fromkeys(conll.SUFFIXES, conll.read_tagged) | others

    def adjust_request(self, request: Request) -> Request:
        return replace(request, reshape=as_words_and_tags, joins_rows=True)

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
        respelt = _usual_spellings(tags)
        names = respelt | {index: respelt.get(name, name) for index, name in names.items()}
        tags = sorted({respelt.get(tag, tag) for tag in tags})
        return super().survey(rows) | {"labels": tags, "tag_names": names}

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        labels = self.stats["labels"]
        return [
            {"words": _members(cell), "tags": [labels[index] for index in tags]}
            for cell, tags in zip(source["text"].to_pylist(), rows.lists("tags"), strict=True)
        ]

    def find_misreading(self, source: pa.Table, rows: Rows) -> str | None:
        sentences = list(map(_members, source["text"].to_pylist()))
        words = {word for sentence in sentences for word in sentence}
        tags = self.stats["labels"]
        fields = "Check data.columns, or name a CoNLL file's fields in data.column_names."
        counting = sum(len(each) > 1 and _counts_up(each) for each in sentences)
        if 2 * counting > len(sentences):
            return f"The words count 1, 2, 3, so they are probably their own numbers. {fields}"
        if odd := [tag for tag in tags if LEFTOVER_TAG.search(tag)]:
            return (
                f"Tags such as {odd[0]!r} hold brackets or quotes, so data.columns.label probably "
                "has lists in a form that was not recognised. Save them as JSON."
            )
        if len(sentences) >= 10 and all(len(sentence) == 1 for sentence in sentences):
            return (
                "Every sentence has one word. If each row of the table is a word, name the column "
                "that numbers the sentences `sentence`, or save the file as CoNLL with no header."
            )
        if len(tags) > 12 and len(tags) >= 0.8 * len(words):
            return (
                f"There are {len(tags):,} tags for {len(words):,} distinct words, so the two are "
                f"probably swapped. {fields}"
            )
        return None

    def encode(self, rows: pa.Table) -> Columns:
        texts = [_join_words(cell) for cell in rows["text"].to_pylist()]
        columns = self._encode_words(texts)
        index = {tag: number for number, tag in enumerate(self.stats["labels"])}
        tagged = [_tags(cell, self.stats["tag_names"]) for cell in rows["label"].to_pylist()]
        for row, (count, tags) in enumerate(zip(columns["loss_terms"], tagged, strict=True)):
            if count != len(tags):
                columns["reason"][row] = f"words and tags differ in number: {count} and {len(tags)}"
            elif unknown := set(tags) - index.keys():
                columns["reason"][row] = f"tag is not one of the model's: {listing(unknown)}"
        indices = [[index.get(tag, 0) for tag in tags] for tags in tagged]
        return columns | {"tags": list_column(indices)}

    def encode_for_prediction(self, rows: pa.Table) -> Columns:
        cells = rows["text"].to_pylist()
        texts = [_join_words(cell) if _is_list(cell) else _find_words(cell) for cell in cells]
        return self._encode_words(texts) | {
            "source": [source for source, _ in texts],
            "bounds": list_column([bounds.ravel() for _, bounds in texts]),
        }

    def _encode_words(self, texts: list[tuple[str, np.ndarray]]) -> Columns:
        # The start of every text is tokenized in one call. Only a long text has more to it.
        heads = [_words(source, bounds[:WORDS_AT_ONCE]) for source, bounds in texts]
        tokenized = [
            self._tokenize_the_rest(source, bounds, head)
            for (source, bounds), head in zip(texts, self.tokenize(heads), strict=True)
        ]
        counts = [len(bounds) for _, bounds in texts]
        placeholder = np.zeros(1, np.int32)
        return {
            "input_ids": list_column([ids if len(ids) else placeholder for ids, _ in tokenized]),
            "word_starts": list_column([starts.astype(np.int32) for _, starts in tokenized]),
            "loss_terms": np.array(counts),
            "truncated": np.zeros(len(texts), bool),
            "reason": [None if count else "missing text" for count in counts],
        }

    def _tokenize_the_rest(self, source: str, bounds: np.ndarray, head: Tokenized) -> Tokenized:
        """Adds the words that come after a text's first WORDS_AT_ONCE."""
        all_tokens, all_starts = [head[0]], [head[1]]
        count = len(head[0])
        for first in range(WORDS_AT_ONCE, len(bounds), WORDS_AT_ONCE):
            # The word before them is included, because a text's first word may get other tokens.
            words = _words(source, bounds[first - 1 : first + WORDS_AT_ONCE])
            [(tokens, starts)] = self.tokenize([words])
            all_tokens.append(tokens[starts[1] :])
            all_starts.append(starts[1:] - starts[1] + count)
            count += len(all_tokens[-1])
        return np.concatenate(all_tokens), np.concatenate(all_starts).clip(0, max(0, count - 1))


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yields each entity's type, first word and last word, by the rules of conlleval and seqeval.

    A tag with no B-, I-, E- or S- before it, such as NOUN, is an entity of one word. A bare B or I
    has the type "_".
    """
    start, current = 0, None
    for number, tag in enumerate([*tags, "O"]):
        prefix, kind = (tag[0], tag[2:] or "_") if re.match("[BIESLU]-|[BI]$", tag) else ("S", tag)
        if current and (prefix in "BSU" or kind != current):
            yield current, start, number - 1
            current = None
        if tag != "O" and not current:
            start, current = number, kind
        if current and prefix in "ESLU":
            yield current, start, number
            current = None


def forward_in_parts(model: nn.Module, parts: list[dict[str, Tensor]]) -> Tensor:
    """Joins the model's outputs for several batches, without the memory growing for each."""
    if len(parts) == 1:
        return model(parts[0])
    outputs, trim = [], Trimmer()
    for part in parts:
        outputs.append(model(part))
        trim()
    return torch.cat(outputs)


def _usual_spellings(tags: list[str]) -> dict[str, str]:
    """Respells a tag set such as 0, b_PER and PER-I as O, B-PER and I-PER.

    A set is left as it is unless all of it follows such a scheme, as parts of speech do not.
    """
    usual = {}
    for tag in tags:
        if tag in ("O", "o", "0"):
            usual[tag] = "O"
        elif match := re.fullmatch(r"(?i)([BIESLU])[-_](.+)", tag):
            usual[tag] = f"{match[1].upper()}-{match[2]}"
        elif match := re.fullmatch(r"(.+)[-_]([BIESLU])", tag):
            usual[tag] = f"{match[2]}-{match[1]}"
        elif tag in ("B", "I"):
            usual[tag] = tag
        elif tag in ("E", "S", "L", "U") and "B" in tags:
            usual[tag] = f"{tag}-_"
        else:
            return {"0": "O"} if "0" in tags and "O" not in tags else {}
    return {tag: spelling for tag, spelling in usual.items() if tag != spelling}


def _counts_up(words: list[str]) -> bool:
    first = 0 if words[0] == "0" else 1
    return words == list(map(str, range(first, first + len(words))))


def _is_list(cell: str | None) -> bool:
    return cell is not None and (LIST_MARK in cell or items(cell) != [cell])


def _members(cell: str | None) -> list[str]:
    """Returns the items of a cell that is a list, and splits any other cell at whitespace."""
    return items(cell) if _is_list(cell) else (cell or "").split()


def _tags(cell: str | None, names: dict[str, str]) -> list[str]:
    return [names.get(tag, tag.strip()) for tag in _members(cell)]


def _words(source: str, bounds: np.ndarray) -> list[str]:
    return [source[start:end] for start, end in bounds.tolist()]


def _find_words(text: str) -> tuple[str, np.ndarray]:
    """Returns raw text, with each word's start and end in it as [words, 2]."""
    spans = (place for match in RAW_WORD.finditer(text) for place in match.span())
    return text, np.fromiter(spans, np.int32).reshape(-1, 2)


def _join_words(cell: str) -> tuple[str, np.ndarray]:
    """Returns a cell's words joined by spaces, with each one's start and end as [words, 2]."""
    words = _members(cell)
    lengths = np.array(list(map(len, words)), np.int32)
    ends = (lengths + 1).cumsum(dtype=np.int32) - 1
    return " ".join(words), np.stack([ends - lengths, ends], 1)
