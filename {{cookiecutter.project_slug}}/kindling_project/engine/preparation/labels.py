"""Works out what kind of Target a label column holds, and its classes' names."""

import re
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, listing
from ..preprocessing.targets import Target
from ..settings import DataSettings
from ..sources import cells
from ..sources.cells import LIST_MARK, Cells
from ..sources.decoding import given_names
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
    if target.kind in ("auto", "multi_label"):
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
    return target, _name_classes(target, texts, tally.field("counts").to_pylist(), settings)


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
    if not cells.mostly(np.isfinite(numbers).sum(), len(numbers)):
        return False
    numbers = np.unique(numbers[np.isfinite(numbers)])
    like_ids = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    return bool((numbers % 1).any() or (len(numbers) > 20 and not like_ids))


def _separator(texts: list[str], certain: bool) -> str | None:
    """Returns the character that joins several labels in one cell, if there is one.

    Unless it is `certain` that the cells hold several labels, most of the parts must also occur
    alone. 'Korea, Republic of' therefore has no separator.
    """
    if all(re.fullmatch(r"\[.*\]", text) for text in texts):
        return ","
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
    return None


def _natural_order(name: str) -> tuple[list[int | str], str]:
    """Returns a sort key that puts 'class2' before 'class10'."""
    pieces = re.split(r"([0-9]{1,18})", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name
