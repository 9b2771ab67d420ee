"""Reads sentences of tagged words in the CoNLL and CoNLL-U formats."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from ..settings import ReadingSettings
from ..sources.base import REASON, Request
from ..sources.decoding import open_text, read_lines
from ..sources.grids import read_delimited
from ..sources.records import from_records

SUFFIXES = (".conll", ".conllu", ".iob", ".bio", ".annotated")
#: Matches only the known forms of comment, because a line's word may itself start with #.
COMMENT = re.compile(r"-DOCSTART-|# *(\S+ =|newdoc$|newpar$)")


def read_tagged(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """Reads one row for each sentence. Blank lines separate the sentences.

    Each line has a word in its first field and the tag in its last. In CoNLL-U, the word is the
    FORM field and the tag is the UPOS field.
    """
    names = request.columns

    def sentence(lines: Iterable[str]) -> dict[str, object]:
        words, tags = [], []
        reason = None
        for line in lines:
            fields = line.split("\t") if "\t" in line else line.split(" ")
            if len(fields) == 10 and re.fullmatch(r"\d+([-.]\d+)?", fields[0]):
                if not fields[0].isdigit():  # In CoNLL-U, ids such as 1-2 and 1.1 are not words.
                    continue
                fields = [fields[1], fields[3]]
            elif COMMENT.match(line):
                continue
            if len(fields) == 1 and "label" in request.required:
                reason = f"a word has no tag: {line[:40]!r}"
            words.append(fields[0])
            tags.append(fields[-1])
        return {names.get("text", "text"): words, names.get("label", "label"): tags, REASON: reason}

    with open_text(path, settings.encoding) as text:
        lines = (line.strip(" \t\r\n") for line in read_lines(text, path))
        rows = (sentence(group) for filled, group in itertools.groupby(lines, bool) if filled)
        yield from from_records((row for row in rows if any(row.values())), request.batch_rows)


def read_txt(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """Reads a .txt file as CoNLL for training, and as one text on each line for prediction."""
    reader = read_delimited if request.predicting else read_tagged
    return reader(path, request, settings)
