"""Works out what kind of Target a label column holds, and its classes' names."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, listing
from ..preprocessing.targets import Target, flag_list
from ..settings import DataSettings
from ..sources import cells
from ..sources.cells import LIST_MARK, Cells
from ..sources.decoding import given_names
from ..sources.literals import parse_literal
from ..sources.spelling import Dialect, decimal_marks

MAX_CLASSES = 100_000


def infer_target(
    labels: Cells, settings: DataSettings, dialect: Dialect
) -> tuple[Target, list[str]]:
    """Returns the target, and warnings about merged spellings. `dialect` is that of the files."""
    tally = pc.value_counts(labels.drop_null())
    distinct = tally.field("values")
    texts = distinct.to_pylist()
    if not texts:
        raise UserError("Every label is empty. Check data.columns.label.")
    target = Target(settings.target, merge=settings.merge_labels, decimal=settings.decimal)
    target.marks = decimal_marks(distinct) or dialect.get("decimal", [])
    if target.kind != "regression" and _is_multi_hot(texts):
        return _multi_hot(target, texts[0], settings), []
    # A question mark among punctuation marks is a class. Among names, it stands for no label.
    if "?" in texts and all(re.search(r"\w", text) for text in texts if text != "?"):
        target.unknown = "?"
        tally = tally.filter(pc.not_equal(distinct, "?"))
        distinct = tally.field("values")
        texts = distinct.to_pylist()
    if target.kind != "regression" and all(map(_is_list, texts)):
        has_one_each = target.kind == "classes" and all(len(cells.items(t)) == 1 for t in texts)
        if has_one_each or (target.kind != "classes" and LIST_MARK not in texts[0]):
            target.separator = ","
        target.separator = settings.label_separator or target.separator
        if target.kind == "auto":
            target.kind = "multi_label"
    elif target.kind in ("auto", "multi_label"):
        target.separator = settings.label_separator or _separator(texts, target.kind != "auto")
        if target.separator and target.kind == "auto" and not settings.label_separator:
            _refuse_rare_pairs(labels, target.separator)
        if target.separator or any(LIST_MARK in text for text in texts):
            target.kind = "multi_label"
    if target.kind == "auto":
        quantity = settings.label_names is None and _is_quantity(distinct, target)
        target.kind = "regression" if quantity else "classes"
    if target.kind == "regression":
        return target, []
    warnings = _name_classes(target, texts, tally.field("counts").to_pylist(), settings)
    return target, warnings + _number_hints(target, settings)


def _is_list(text: str) -> bool:
    is_bracketed = text.startswith("[") and text.endswith("]")
    return LIST_MARK in text or is_bracketed or isinstance(parse_literal(text), list)


def _is_multi_hot(texts: list[str]) -> bool:
    lengths = set()
    for text in texts:
        if (flags := flag_list(text)) is None:
            return False
        lengths.add(len(flags))
    return len(lengths) == 1


def _multi_hot(target: Target, example: str, settings: DataSettings) -> Target:
    """Names the places of the vectors by `data.label_names`, or else by their numbers."""
    width = len(cells.items(example))
    names = given_names(settings.label_names or range(width))
    if len(names) != width:
        raise UserError(f"Each label has {width} flags, and data.label_names {len(names)} names.")
    kind = "multi_label" if target.kind == "auto" else target.kind
    return replace(target, kind=kind, names=names, multi_hot=True)


def _number_hints(target: Target, settings: DataSettings) -> list[str]:
    """Warns of whole numbers that are read as classes, and may not be meant so."""
    names = target.names
    if target.kind != "classes" or not all(re.fullmatch(r"-?\d+", name) for name in names):
        return []
    if "-1" in names and "0" in names and len(names) > 3:
        return [
            "The label -1 is read as a class. If it means that a row has no label, leave those "
            "rows out, as in 'data.filter=label != -1'."
        ]
    if len(names) > 10 and settings.target == "auto" and not settings.label_names:
        return [
            f"The labels are whole numbers, and are read as {len(names):,} classes. If they are "
            "counts or ratings, set data.target=regression."
        ]
    return []


def _refuse_rare_pairs(labels: Cells, separator: str) -> None:
    joined = pc.match_substring(labels, separator)
    if pc.mean(joined).as_py() < 0.01:
        raise UserError(
            f"A few rows hold two labels, such as {labels.filter(joined)[0].as_py()!r}. "
            "Correct them, or set data.target=multi_label or data.target=classes."
        )


def _name_classes(
    target: Target, texts: list[str], counts: list[int], settings: DataSettings
) -> list[str]:
    """Sets the target's class names, and returns warnings about spellings that were merged."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in zip(texts, counts, strict=True):
        for name in target.parts(text):
            spellings[target.identity(name)][name] += count
    if not 2 <= len(spellings) <= MAX_CLASSES:
        raise UserError(
            f"The label column has {len(spellings):,} distinct values ({listing(texts, 3)}), and "
            f"a classifier needs 2 to {MAX_CLASSES:,}. Check data.columns.label and data.target."
        )
    if settings.label_names is None:
        ordered = [spellings[key] for key in sorted(spellings, key=_natural_order)]
        target.names = [min(group, key=lambda name: (-group[name], name)) for group in ordered]
    else:
        target.names = given_names(settings.label_names)
        target.numbered = not spellings.keys() <= set(map(target.identity, target.names))
    merged = [listing(group) for group in spellings.values() if len(group) > 1]
    if len(merged) > 5:
        merged = ["; ".join(merged[:3]) + f"; and {len(merged) - 3:,} more such sets each"]
    return [
        f"The labels {group} are read as one class. data.merge_labels=false parts them."
        for group in merged
    ]


def _is_quantity(distinct: pa.Array, target: Target) -> bool:
    """Says whether the labels are numbers to regress on.

    Numbers with a fractional part are. So are many whole numbers, unless they count up from 0 or 1
    like class ids.
    """
    distinct = distinct.filter(~cells.is_missing(distinct))
    if len(distinct) < 3 or pc.any(pc.match_substring_regex(distinct, r"^0[0-9]")).as_py():
        return False
    numbers = target.numbers(distinct)
    if not cells.mostly(int(np.isfinite(numbers).sum()), len(numbers)):
        return False
    numbers = np.unique(numbers[np.isfinite(numbers)])
    like_ids = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    return bool((numbers % 1).any() or (len(numbers) > 20 and not like_ids))


def _separator(texts: list[str], certain: bool) -> str | None:
    """Returns the character that joins several labels in one cell, if there is one.

    Unless it is `certain` that the cells hold several labels, most of the parts must also occur
    alone. 'Korea, Republic of' therefore has no separator.
    """
    whole_labels = set(texts)
    for separator in "|;,":
        joined = [text for text in texts if separator in text]
        parts = {part.strip() for text in joined for part in text.split(separator)}
        if joined and (certain or len(parts & whole_labels) > len(parts) / 2):
            if not certain and all(re.fullmatch(r"-?\d+,\d+", text) for text in joined):
                raise UserError(
                    f"The label {joined[0]!r} could be two labels or a number with a decimal "
                    "comma. Set data.target=multi_label or data.target=regression."
                )
            return separator
    # doccano joins labels by #. Names such as C# end in it, and are left whole.
    named = {part for text in texts if "#" in text for part in text.split("#")}
    if named and "" not in named and (certain or len(named & whole_labels) > len(named) / 2):
        return "#"
    return None


def _natural_order(name: str) -> tuple[list[int | str], str]:
    """Returns a sort key that puts 'class2' before 'class10'."""
    pieces = re.split(r"([0-9]{1,18})", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name
