"""The label column as classes, several labels per row, or a number to regress on.

The kind and the class names come from all splits, so an index means the same in each, and a class
that training lacks is scored as the error it is. The scale of a number comes from training alone.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..sources import cells
from ..sources.cells import LIST_MARK, Cells, respell
from ..sources.names import plain_name
from ..sources.spelling import Dialect, learn_spelling
from .rows import Rows, list_column


@dataclass
class Target:
    kind: str  # classes, multi_label or regression
    names: list[str] = field(default_factory=list)
    separator: str | None = None
    merge: bool = True
    numbered: bool = False  # the data holds indices into `names`
    decimal: str | None = None  # data.decimal
    marks: list[str] = field(default_factory=list)  # the decimal marks that the data showed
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
        name = plain_name(name)
        return name.casefold() if len(name) > 1 else name

    @cached_property
    def _indices(self) -> dict[str, int]:
        indices = {self.identity(name): index for index, name in enumerate(self.names)}
        return indices | {str(index): index for index in range(len(self.names) * self.numbered)}

    def numbers(self, labels: pa.Array) -> np.ndarray:
        """A few labels may not show their decimal mark, and are then read as all of them were."""
        dialect = Dialect(decimal=self.marks)
        rewrites = learn_spelling({"label": labels}, "the data", self.decimal, True, dialect)
        return cells.to_numbers(respell(labels, rewrites["label"]) if rewrites else labels)

    def encode(self, labels: Cells) -> tuple[pa.Array, list[str | None]]:
        """Numbers or lists of class indices, and the reason where a label cannot be used."""
        distinct = pc.unique(labels)
        texts = distinct.to_pylist()
        if self.kind == "regression":
            numbers = self.numbers(distinct)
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
