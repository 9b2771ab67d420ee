"""Turns the other forms of tagged text into a list of words and a list of tags for each row.

They are character spans, as labelling tools write them, and tables with one word in each row.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..settings import ReadingSettings
from ..sources import cells, nested
from ..sources.base import REASON, Request
from ..sources.cells import name_in, with_column
from ..sources.names import column_key
from ..sources.records import from_records, to_column

#: A word of raw text is a URL, a Chinese or Japanese character, letters and digits that may
#: be joined by an apostrophe, a point or a hyphen, or any other single character.
RAW_WORD = re.compile(
    r"https?://\S+|[\u3040-\u9fff]|[@#]?[^\W\u3040-\u9fff]+(?:['\u2019.-]\w+)*|\S"
)
#: The columns that stand in for a role, if the data has none of the role's own name.
USUAL_NAMES = {
    "text": ("tokens", "words", "data.text"),
    "label": ("labels", "entities", "spans", "annotations", "ner_tags", "tags"),
}
SENTENCE_COLUMN = re.compile(r"sent(ence)?(_?(#|id|idx|index|no|nr|num|number))?")

#: The first character of an entity, the one after its last, and its type.
Span = tuple[int, int, str]


def as_words_and_tags(
    tables: Iterator[pa.Table], request: Request, settings: ReadingSettings
) -> Iterator[pa.Table]:
    """This function is a Reshape."""
    tables = (_with_usual_names(table, request) for table in tables)
    for table in _by_sentence(tables, request):
        text = name_in(table, request.columns["text"])
        label = name_in(table, request.columns.get("label", ""))
        yield _from_spans(table, text, label) if text and label else table


def _with_usual_names(table: pa.Table, request: Request) -> pa.Table:
    for role, names in USUAL_NAMES.items():
        if request.columns.get(role) == role and not name_in(table, role):
            table = nested.with_paths(table, names)
            if found := name_in(table, *names):
                table = table.rename_columns({found: role})
    return table


def _by_sentence(tables: Iterator[pa.Table], request: Request) -> Iterator[pa.Table]:
    """Joins the rows of a table that has one word in each, and a column that numbers sentences."""
    first = next(tables, None)
    if first is None:
        return
    tables = itertools.chain([first], tables)
    names = (name_in(first, request.columns.get(role, "")) for role in ("text", "label"))
    listed = list(filter(None, names))
    numbering = [name for name in first.column_names if SENTENCE_COLUMN.fullmatch(column_key(name))]
    numbering = [name for name in numbering if name not in listed]
    if numbering and listed and all(_holds_single_words(first[name]) for name in listed):
        rows = (row for table in tables for row in table.to_pylist())
        tables = from_records(_sentences(rows, numbering[0], listed), request.batch_rows)
        if column_key(numbering[0]) not in map(column_key, request.columns.values()):
            tables = (table.drop_columns(numbering[0]) for table in tables)
    yield from tables


def _holds_single_words(column: cells.Cells) -> bool:
    if not (cells.holds_text(column) or cells.holds_numbers(column)):
        return False
    has_several = pc.match_substring_regex(cells.as_text(column), r"\s|^\[.")
    return (pc.mean(has_several).as_py() or 0) < 0.05


def _sentences(
    rows: Iterator[dict[str, Any]], numbering: str, listed: list[str]
) -> Iterator[dict[str, Any]]:
    """A sentence's number may stand in all of its rows, or only in the first."""
    sentence: dict[str, Any] = {}
    for row in rows:
        if not sentence or row[numbering] not in (None, "", sentence[numbering]):
            if sentence:
                yield sentence
            sentence = row | {name: [] for name in listed}
        for name in listed:
            sentence[name].append("" if row[name] is None else row[name])
        sentence[REASON] = sentence.get(REASON) or row.get(REASON)
    yield sentence


def _from_spans(table: pa.Table, text: str, label: str) -> pa.Table:
    """Converts a table whose labels are character spans. Any other is returned as it is."""
    if not cells.holds_text(table[text]):
        return table
    slices = (table[label][start : start + 64] for start in range(0, len(table), 64))
    example = next((cell for each in slices for cell in cells.values_of(each) if cell), None)
    if example is not None and not _may_hold_spans(example):
        return table
    annotations = cells.values_of(table[label])
    if all(annotation is None for annotation in annotations):
        return table
    all_words, all_tags = [], []
    reasons = table[REASON].to_pylist() if REASON in table.column_names else [None] * len(table)
    for row, (raw, annotation) in enumerate(zip(table[text].to_pylist(), annotations, strict=True)):
        try:
            words, tags = _tag_words(raw or "", sorted(set(_spans(annotation))))
        except (ValueError, TypeError, LookupError) as error:
            words, tags = [], []
            reasons[row] = reasons[row] or f"its spans cannot be used: {error}"
        all_words.append(words)
        all_tags.append(tags)
    table = with_column(with_column(table, text, to_column(all_words)), label, to_column(all_tags))
    return with_column(table, REASON, pa.array(reasons, pa.string()))


def _may_hold_spans(cell: object) -> bool:
    return isinstance(cell, dict) or (isinstance(cell, list) and isinstance(cell[0], list | dict))


def _spans(annotation: Any) -> Iterator[Span]:
    """Yields the spans in the forms of doccano, spaCy, Prodigy and Label Studio."""
    if annotation is None:
        raise ValueError("it has no annotation")
    if isinstance(annotation, dict):
        annotation = annotation["entities"]
    if any(isinstance(item, dict) and "result" in item for item in annotation):
        done = [item for item in annotation if not item.get("was_cancelled")]
        if not done:
            raise ValueError("every annotation of it was cancelled")
        values = [result.get("value", {}) for result in done[0]["result"]]
        annotation = [value for value in values if "labels" in value]
    for item in annotation:
        if isinstance(item, dict):
            start, end = (item.get(key, item.get(f"{key}_offset")) for key in ("start", "end"))
            item = start, end, item.get("label") or item["labels"][0]
        start, end, kind = item
        yield int(start), int(end), str(kind)


def _tag_words(text: str, spans: list[Span]) -> tuple[list[str], list[str]]:
    """Splits a text into words, as predict.py does and also wherever a span begins or ends."""
    words: list[str] = []
    tags: list[str] = []
    done = 0
    for start, end, kind in [*spans, (len(text), len(text), "")]:
        if not done <= start <= end <= len(text):
            raise ValueError("they overlap, or lie outside the text")
        before, inside = RAW_WORD.findall(text[done:start]), RAW_WORD.findall(text[start:end])
        words += before + inside
        tags += ["O"] * len(before) + [f"{'I' if n else 'B'}-{kind}" for n in range(len(inside))]
        done = end
    return words, tags
