"""The label column as classes, several labels per row, or a number to regress on.

The kind and the class names come from all splits, so an index means the same in each, and a class
that training lacks is scored as the error it is. The scale of a number comes from training alone.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..sources import cells
from ..sources.base import LEFT_OUT
from ..sources.cells import LIST_MARK, Cells, respell
from ..sources.literals import parse_literal
from ..sources.names import plain_name
from ..sources.spelling import Dialect, learn_spelling
from .rows import Rows, Stats, list_column

#: How the items of a multi-hot vector are spelt.
FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def flag_list(label: str) -> list[bool] | None:
    """Returns the flags in a cell that is a list of two or more zeros and ones."""
    members = [member.lower() for member in cells.items(label)]
    is_vector = len(members) > 1 and all(member in FLAGS for member in members)
    return [FLAGS[member] for member in members] if is_vector else None


@dataclass
class Target:
    """Describes the label column, and encodes it. A run stores these fields in its statistics."""

    #: One of "classes", "multi_label" and "regression".
    kind: str
    #: The class names, in the order of their indices.
    names: list[str] = field(default_factory=list)
    #: The character between the labels in a multi-label cell.
    separator: str | None = None
    #: Whether different spellings of a name are one class.
    merge: bool = True
    #: Whether the data holds indices into `names`.
    numbered: bool = False
    #: Whether each cell is a list with a 0 or a 1 for each class.
    multi_hot: bool = False
    #: The label that stands for an unknown one, if the data has such.
    unknown: str | None = None
    #: The value of `data.decimal`.
    decimal: str | None = None
    #: The decimal marks that the data showed.
    marks: list[str] = field(default_factory=list)
    mean: float = 0.0
    std: float = 1.0
    #: For a multi-label target, the fraction of the training rows that have each class.
    shares: list[float] = field(default_factory=list)

    @property
    def width(self) -> int:
        return len(self.names) or 1

    def parts(self, label: str) -> list[str]:
        """Returns the class names in one cell."""
        if self.multi_hot:
            flags = flag_list(label)
            if flags is None or len(flags) != len(self.names):
                return [label] if label else []
            return [name for name, flag in zip(self.names, flags, strict=True) if flag]
        if self.kind != "multi_label" and not self.separator:
            return [label]
        if self.separator and isinstance(parse_literal(label), list):
            return [name for name in map(str.strip, cells.items(label)) if name]
        if self.separator:
            label = label.strip("[]").replace(self.separator, LIST_MARK)
        names = [part.strip(" '\"") for part in label.split(LIST_MARK)]
        return [name for name in names if name]

    def identity(self, name: str) -> str:
        """Returns a key that all spellings of a class share. Single letters keep their case."""
        if not self.merge:
            return name
        name = plain_name(name)
        return name.casefold() if len(name) > 1 else name

    @cached_property
    def _indices(self) -> dict[str, int]:
        indices = {self.identity(name): index for index, name in enumerate(self.names)}
        if self.numbered:
            indices |= {str(index): index for index in range(len(self.names))}
        return indices

    def numbers(self, labels: pa.Array) -> np.ndarray:
        """Parses the labels. If these few show no decimal mark, that of the whole data is used."""
        dialect = Dialect(decimal=self.marks)
        rewrites = learn_spelling({"label": labels}, "the data", self.decimal, True, dialect)
        return cells.to_numbers(respell(labels, rewrites["label"]) if rewrites else labels)

    def encode(self, labels: Cells) -> tuple[pa.Array, list[str | None]]:
        """Returns the labels as numbers or class indices, and a reason for each unusable one."""
        distinct = pc.unique(labels)
        texts = distinct.to_pylist()
        if self.kind == "regression":
            numbers = self.numbers(distinct)
            bad = np.isnan(numbers)
            values = pa.array(np.nan_to_num(numbers))
        else:
            index_sets = [
                {self._indices.get(self.identity(name), -1) for name in self.parts(text or "")}
                for text in texts
            ]
            if self.kind == "classes":
                index_sets = [indices if len(indices) == 1 else {-1} for indices in index_sets]
            bad = np.array([-1 in indices for indices in index_sets])
            if self.kind == "classes":
                values = pa.array([indices.pop() for indices in index_sets], pa.int64())
            else:
                values = list_column([sorted(indices - {-1}) for indices in index_sets], np.int32)
        fault = "not a number" if self.kind == "regression" else "not one of the model's classes"
        reasons = np.full(len(texts), None)
        for row in np.flatnonzero(bad):
            reasons[row] = f"label is {fault}: {texts[row]!r}" if texts[row] else "missing label"
            if self.unknown and texts[row] == self.unknown:
                reasons[row] = f"{LEFT_OUT}: its label is {self.unknown}"
        which = pc.index_in(labels, distinct, skip_nulls=False).to_numpy()
        return values.take(which), reasons[which].tolist()

    def fit(self, train: Rows) -> Stats:
        """Returns the fields that come from the training split."""
        if self.kind == "regression":
            values = train.array("label")
            return {"mean": float(values.mean()), "std": float(values.std()) or 1.0}
        if self.kind == "classes":
            return {}
        labels = pc.list_flatten(train.examples.column("label").take(train.index)).to_numpy()
        counts = np.bincount(labels, minlength=self.width)
        return {"shares": ((counts + 0.5) / (len(train) + 1)).tolist()}

    def collate(self, rows: Rows) -> torch.Tensor:
        """Returns class indices or standardised numbers as [rows], or multi-hot [rows, classes]."""
        if self.kind == "regression":
            return torch.from_numpy((rows.array("label") - self.mean) / self.std).float()
        if self.kind == "classes":
            return torch.from_numpy(rows.array("label"))
        multi_hot = np.zeros((len(rows), self.width), np.float32)
        for row, indices in enumerate(rows.lists("label")):
            multi_hot[row, indices] = 1
        return torch.from_numpy(multi_hot)
