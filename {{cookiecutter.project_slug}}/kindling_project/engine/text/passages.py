"""Cuts running text into passages for a language model."""

import textwrap
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from ..settings import ReadingSettings
from ..sources.base import Reader, Request
from ..sources.decoding import open_text, read_lines
from ..sources.grids import read_delimited
from ..sources.records import from_records


def read_passages(
    path: Path, request: Request, settings: ReadingSettings, limit: int
) -> Iterator[pa.Table]:
    """Joins whole lines into passages of up to `limit` characters. A longer line is wrapped.

    A blank line also ends a passage that is more than half full.
    """
    if request.predicting:  # Each line is then a text of its own.
        yield from read_delimited(path, request, settings)
        return
    name = request.columns["text"]

    def passages(lines: Iterable[str]) -> Iterator[str]:
        passage = ""
        for line in (line.rstrip("\r\n") for line in lines):
            pieces = textwrap.wrap(line, limit) if len(line) > limit else [line]
            for piece in pieces:
                if len(passage) + len(piece) > limit or (not piece and len(passage) > limit / 2):
                    yield passage
                    passage = ""
                passage += f"{piece}\n"
        yield passage

    with open_text(path, settings.encoding) as text:
        rows = ({name: passage} for passage in passages(read_lines(text, path)) if passage.strip())
        yield from from_records(rows, request.batch_rows)


def passage_readers(max_length: int) -> dict[str, Reader]:
    """Returns a .txt reader whose passages should fit in `max_length` tokens.

    It assumes 2.5 characters per token, and most text has more.
    """
    return {".txt": partial(read_passages, limit=int(2.5 * max_length))}
