"""Reads sentences of tagged words in CoNLL-U, and in the CoNLL formats with any order of fields."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ..errors import UserError
from ..settings import ReadingSettings
from ..sources.base import REASON, Request
from ..sources.decoding import open_text, read_lines, read_text
from ..sources.grids import read_delimited
from ..sources.names import column_key
from ..sources.records import from_records

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".annotated")
CONLL_U = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
#: Matches the known forms of comment. A line's word may itself start with #.
COMMENT = re.compile(r"-DOCSTART-|# *(\S+ =|newdoc$|newpar$)|# \S.* = ")
#: Matches a tag that marks a part of an entity, such as B-PER.
ENTITY_TAG = re.compile(r"[BIESLU][-_]\S+|[BI]")
#: The fields are chosen from this many of the first lines.
HEAD_LINES = 2000


class Fields(NamedTuple):
    """Where a line's word and tag are, and how many fields most lines have."""

    word: int
    tag: int
    width: int


def read_tagged(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """Reads one row for each sentence. Blank lines separate the sentences."""
    text_name, label_name = (request.columns.get(role, role) for role in ("text", "label"))

    def sentence(lines: Iterable[str], places: Fields) -> dict[str, object]:
        words: list[str] = []
        tags: list[str] = []
        reason = None
        for line in lines:
            fields = _split(line, settings.separator)
            if _is_conll_u(fields) and not fields[0].isdigit():  # Ids such as 1-2 are not words.
                continue
            if _is_comment(line, fields, places.width, starts_sentence=not words):
                continue
            if len(fields) <= max(places.word, places.tag, 1) and "label" in request.required:
                reason = f"a word has no tag: {line[:40]!r}"
            words.append(fields[min(places.word, len(fields) - 1)])
            tags.append(fields[min(places.tag, len(fields) - 1)])
        return {text_name: words, label_name: tags, REASON: reason}

    with open_text(path, settings.encoding) as text:
        lines = (line.strip(" \t\r\n") for line in read_lines(text, path))
        head = list(itertools.islice(lines, HEAD_LINES))
        places = _choose_fields(head, (text_name, label_name), settings, path)
        groups = itertools.groupby(itertools.chain(head, lines), bool)
        rows = (sentence(group, places) for filled, group in groups if filled)
        yield from from_records((row for row in rows if any(row.values())), request.batch_rows)


def _split(line: str, separator: str | None) -> list[str]:
    if separator:
        return line.split(separator)
    return line.split("\t") if "\t" in line else re.split(" +", line)


def _is_conll_u(fields: list[str]) -> bool:
    return len(fields) == len(CONLL_U) and bool(re.fullmatch(r"\d+([-.]\d+)?", fields[0]))


def _is_comment(line: str, fields: list[str], width: int, starts_sentence: bool) -> bool:
    """Above a sentence, a line that starts with # is a comment unless it has a word's fields."""
    if line[0] not in "#-" or _is_conll_u(fields):
        return False
    is_odd = len(fields) != width or " " in fields[0]
    return bool(COMMENT.match(line)) or (starts_sentence and line[0] == "#" and is_odd)


def _choose_fields(
    head: list[str], names: tuple[str, str], settings: ReadingSettings, path: Path
) -> Fields:
    """Takes the first field as the word and the last as the tag, unless the lines disagree."""
    lines = [line for line in head if line and not line.startswith(("#", "-DOCSTART-"))]
    split = [_split(line, settings.separator) for line in lines]
    width = Counter(map(len, split)).most_common(1)[0][0] if split else 1
    rows = [fields for fields in split if len(fields) == width]
    is_conll_u = bool(rows) and all(map(_is_conll_u, rows))
    if given := settings.column_names or (CONLL_U if is_conll_u else None):
        keys = list(map(column_key, given))
        word, tag = (keys.index(key) if key in keys else None for key in map(column_key, names))
        if settings.column_names and (word is None or tag is None or len(keys) != width):
            raise UserError(
                f"data.column_names must name the {width} fields of {path}, with {names[0]} and "
                f"{names[1]} among them."
            )
        return Fields(1 if word is None else word, 3 if tag is None else tag, width)

    columns = list(zip(*rows, strict=True))
    tagged = [place for place, column in enumerate(columns) if _holds_entity_tags(column)]
    is_numbered = width > 2 and _counts_up(columns[0])
    if is_numbered and len(tagged) > 1:
        raise UserError(
            f"The lines of {path} have several fields of tags. Name its fields, as in "
            "data.column_names=[number,text,label,other]."
        )
    if tagged == [0] and width > 1:
        return Fields(1, 0, width)
    is_last_unused = bool(tagged) and len(set(columns[-1])) == 1
    return Fields(int(is_numbered), tagged[-1] if is_last_unused else -1, width)


def _holds_entity_tags(column: tuple[str, ...]) -> bool:
    inside = [value for value in column if value not in ("O", "0")]
    return bool(inside) and sum(map(bool, map(ENTITY_TAG.fullmatch, inside))) >= 0.9 * len(inside)


def _counts_up(column: tuple[str, ...]) -> bool:
    """Says whether each value is one more than the last, or begins a sentence at 0 or 1."""
    if not all(map(str.isdecimal, column)):
        return False
    return all(int(now) in (0, 1, int(before) + 1) for before, now in itertools.pairwise(column))


def read_txt(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """Reads a .txt file as CoNLL for training, and as one text on each line for prediction."""
    reader = read_delimited if request.predicting else read_tagged
    return reader(path, request, settings)


def read_tsv(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """Reads a .tsv file as CoNLL if it has no header, and blank lines between its sentences."""
    head = read_text(path, settings.encoding, 1 << 16).strip().splitlines()
    has_header = any(request.is_header(re.split(r"[\t,;|]", line)) for line in head[:50])
    has_sentences = not all(map(str.strip, head))
    has_words = not any(" " in line.strip() for line in head if not line.startswith("#"))
    is_conll = has_sentences and has_words and not has_header
    return (read_tagged if is_conll else read_delimited)(path, request, settings)
