"""The label column as classes, several labels per row, or a number to regress on.

The kind and the class names come from all splits, so an index means the same in each, and a class
that training lacks is scored as the error it is. The scale of a number comes from training alone.
"""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..errors import UserError, listing
from . import cells
from .rows import Rows, list_column
from .settings import DataSettings

#: Joins the labels of a cell that was a list in its file.
LIST_MARK = "\x1f"
MAX_CLASSES = 100_000


def items(cell: str | None) -> list[str]:
    """The members of a cell that was a list, or is one written as JSON. Else the cell alone."""
    if cell and cell.startswith("[") and LIST_MARK not in cell:
        with suppress(ValueError, RecursionError):
            members = json.loads(cell)
            return [member if isinstance(member, str) else json.dumps(member) for member in members]
    return (
        [] if cell is None or cell == LIST_MARK else cell.removesuffix(LIST_MARK).split(LIST_MARK)
    )


@dataclass
class Target:
    kind: str  # classes, multi_label or regression
    names: list[str] = field(default_factory=list)
    separator: str | None = None
    merge: bool = True
    numbered: bool = False  # the data holds indices into `names`
    decimal: str | None = None
    mean: float = 0.0
    std: float = 1.0
    shares: list[float] = field(default_factory=list)  # of the training rows, for several labels

    @property
    def width(self) -> int:
        return len(self.names) or 1

    def parts(self, label: str) -> list[str]:
        if self.kind != "multi_label":
            return [label]
        if self.separator:
            label = label.strip("[]").replace(self.separator, LIST_MARK)
        return [name for part in label.split(LIST_MARK) if (name := part.strip(" '\""))]

    def identity(self, name: str) -> str:
        """Equal for spellings of one class. Single letters keep their case: 'a' is not 'A'."""
        if not self.merge:
            return name
        name = " ".join(unicodedata.normalize("NFKC", name).split()).rstrip(".") or name
        name = re.sub(r"^(-?\d+)\.0$", r"\1", name)
        return name.casefold() if len(name) > 1 else name

    @cached_property
    def _indices(self) -> dict[str, int]:
        indices = {self.identity(name): index for index, name in enumerate(self.names)}
        return indices | {str(index): index for index in range(len(self.names) * self.numbered)}

    def encode(self, labels: cells.Cells) -> tuple[pa.Array, list[str | None]]:
        """Numbers or lists of class indices, and the reason where a label cannot be used."""
        distinct = pc.unique(labels)
        texts = distinct.to_pylist()
        if self.kind == "regression":
            numbers = _numbers(distinct, self.decimal)
            bad, values = np.isnan(numbers), pa.array(np.nan_to_num(numbers))
        else:
            found = [
                {self._indices.get(self.identity(name), -1) for name in self.parts(text or "")}
                for text in texts
            ]
            bad = np.array([-1 in indices for indices in found])
            if self.kind == "classes":
                values = pa.array([indices.pop() for indices in found], pa.int64())
            else:
                values = list_column([sorted(indices - {-1}) for indices in found], np.int32)
        fault = "not a number" if self.kind == "regression" else "not one of the model's classes"
        reasons = np.full(len(texts), None)
        for row in np.flatnonzero(bad):
            reasons[row] = f"label is {fault}: {texts[row]!r}" if texts[row] else "missing label"
        which = pc.index_in(labels, distinct, skip_nulls=False).to_numpy()
        return values.take(which), reasons[which].tolist()

    def fit(self, train: Rows) -> dict[str, Any]:
        """The fields that come from the training split."""
        if self.kind == "regression":
            values = train.array("label")
            return {"mean": float(values.mean()), "std": float(values.std()) or 1.0}
        if self.kind == "classes":
            return {}
        labels = pc.list_flatten(train.examples.column("label").take(train.index)).to_numpy()
        counts = np.bincount(labels, minlength=self.width)
        return {"shares": ((counts + 0.5) / (len(train) + 1)).tolist()}

    def collate(self, rows: Rows) -> torch.Tensor:
        """Class indices [rows], standardised numbers [rows], or 0 and 1 as [rows, classes]."""
        if self.kind == "regression":
            return torch.from_numpy((rows.array("label") - self.mean) / self.std).float()
        if self.kind == "classes":
            return torch.from_numpy(rows.array("label"))
        marks = np.zeros((len(rows), self.width), np.float32)
        for row, indices in enumerate(rows.lists("label")):
            marks[row, indices] = 1
        return torch.from_numpy(marks)


def survey_target(labels: cells.Cells, settings: DataSettings) -> tuple[Target, list[str]]:
    """The target that the labels describe, and warnings about spellings that were merged."""
    tally = pc.value_counts(labels.drop_null())
    texts = tally.field("values").to_pylist()
    if not texts:
        raise UserError("Every label is empty. Check data.columns.label.")
    target = Target(settings.target, merge=settings.merge_labels, decimal=settings.decimal)
    if target.kind in ("auto", "multi_label"):
        target.separator = settings.label_separator or _separator(texts, target.kind != "auto")
        if target.separator and target.kind == "auto" and not settings.label_separator:
            joined = pc.match_substring(labels, target.separator)
            if pc.mean(joined).as_py() < 0.01:
                raise UserError(
                    f"A few rows hold two labels, such as {labels.filter(joined)[0].as_py()!r}. "
                    "Correct them, or set data.target=multi_label or data.target=classes."
                )
        if target.separator or any(LIST_MARK in text for text in texts):
            target.kind = "multi_label"
    if target.kind == "auto":
        quantity = settings.label_names is None and _is_quantity(tally.field("values"), target)
        target.kind = "regression" if quantity else "classes"
    if target.kind == "regression":
        return target, []

    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in zip(texts, tally.field("counts").to_pylist(), strict=True):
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
    return target, [
        f"The labels {group} are read as one class. data.merge_labels=false parts them."
        for group in merged
    ]


def _numbers(labels: pa.Array, decimal: str | None) -> np.ndarray:
    rewrite = cells.learn_spelling({"label": labels}, "the data", decimal, True, {}).get("label")
    return cells.to_numbers(cells.respell(labels, rewrite) if rewrite else labels)


def _is_quantity(distinct: pa.Array, target: Target) -> bool:
    """Fractions are, and so are many whole numbers, unless they count up from 0 or 1 like ids."""
    distinct = distinct.filter(~cells.is_missing(distinct))
    if len(distinct) < 3 or pc.any(pc.match_substring_regex(distinct, r"^0[0-9]")).as_py():
        return False
    numbers = _numbers(distinct, target.decimal)
    if not cells.mostly(np.isfinite(numbers).sum(), len(numbers)):
        return False
    numbers = np.unique(numbers[np.isfinite(numbers)])
    like_ids = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    return bool((numbers % 1).any() or (len(numbers) > 20 and not like_ids))


def _separator(texts: list[str], certain: bool) -> str | None:
    """The mark that joins labels which also occur alone. 'Korea, Republic of' has none."""
    if all(re.fullmatch(r"\[.*\]", text) for text in texts):
        return ","
    alone = set(texts)
    for mark in "|;,":
        joined = [text for text in texts if mark in text]
        parts = {part.strip() for text in joined for part in text.split(mark)}
        if joined and (certain or len(parts & alone) > len(parts) / 2):
            if not certain and all(re.fullmatch(r"-?\d+,\d+", text) for text in joined):
                raise UserError(
                    f"The label {joined[0]!r} could be two labels or a number with a decimal "
                    "comma. Set data.target=multi_label or data.target=regression."
                )
            return mark
    return None


def given_names(names: Any) -> list[str]:
    if not isinstance(names, str):
        return [str(name) for name in names]
    try:
        lines = Path(names).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"data.label_names must be a list or a UTF-8 file: {error}") from error
    return [line.strip() for line in lines if line.strip()]


def _natural_order(name: str) -> tuple[list[Any], str]:
    pieces = re.split(r"([0-9]{1,18})", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name
