"""Sentences of tagged words, in CoNLL's forms."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..settings import ReadingSettings
from ..sources.base import REASON, Request
from ..sources.decoding import open_text, read_lines
from ..sources.grids import read_delimited
from ..sources.records import from_records

SUFFIXES = (".conll", ".conllu", ".iob", ".bio", ".annotated")
#: A line may also start with # because that is its word.
COMMENT = re.compile(r"-DOCSTART-|# *(\S+ =|newdoc$|newpar$)")


def read_tagged(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """A word on each line, first, with its tag last. In CoNLL-U, the FORM and the UPOS."""
    names = request.columns

    def sentence(lines: Iterable[str]) -> dict[str, Any]:
        words, tags, reason = [], [], None
        for line in lines:
            fields = line.split("\t") if "\t" in line else line.split(" ")
            if len(fields) == 10 and re.fullmatch(r"\d+([-.]\d+)?", fields[0]):
                fields = [fields[1], fields[3]] if fields[0].isdigit() else []
            elif COMMENT.match(line):
                continue
            if len(fields) == 1 and "label" in request.required:
                reason = f"a word has no tag: {line[:40]!r}"
            words += fields[:1]
            tags += fields[-1:]
        return {names.get("text", "text"): words, names.get("label", "label"): tags, REASON: reason}

    with open_text(path, settings.encoding) as text:
        lines = (line.strip(" \t\r\n") for line in read_lines(text, path))
        rows = (sentence(group) for filled, group in itertools.groupby(lines, bool) if filled)
        yield from from_records((row for row in rows if any(row.values())), request.batch_rows)


def read_txt(path: Path, request: Request, settings: ReadingSettings) -> Iterator[pa.Table]:
    """A .txt file is in CoNLL's form for training, and has a text on each line for prediction."""
    reader = read_delimited if request.predicting else read_tagged
    return reader(path, request, settings)
