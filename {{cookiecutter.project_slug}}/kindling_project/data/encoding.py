"""Applies a Preprocessor and the Target together: the one path from rows to a batch.

Training, evaluation, streams and prediction all go through this, so they cannot drift apart.
"""

import copy
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from .preprocessor import Preprocessor, Stats
from .rows import Examples, Rows
from .settings import DataSettings
from .sources.base import FEATURE, Request
from .sources.standard import BOOKKEEPING
from .targets import Target, survey_target

#: Roles that any task can have. They are read only if `data.columns` names them.
BY_NAME = ("group", "split")


class Encoder:
    def __init__(self, preprocessor: Preprocessor, stats: Stats) -> None:
        self.preprocessor = preprocessor
        preprocessor.stats = stats
        self.target = Target(**stats["target"]) if "target" in stats else None

    def encode(self, rows: pa.Table, index: Any = None) -> pa.Table | None:
        """The rows that have no reason yet, encoded, with their `index`; None if there are none."""
        usable = rows["reason"].is_null().to_numpy(False)
        if not usable.any():
            return None
        rows = rows if usable.all() else rows.filter(usable)
        columns = self.preprocessor.encode(rows)
        reasons = [pa.array(columns.pop("reason", [None] * len(rows)), pa.string())]
        if self.target and "label" in rows.column_names:
            columns["label"], faults = self.target.encode(rows["label"])
            reasons.append(pa.array(faults, pa.string()))
        if "key" not in columns:
            columns["key"] = input_keys(rows, self.preprocessor.answer_roles)
        if not self.target:  # for the data's fingerprint
            answers = [name for name in self.preprocessor.answer_roles if name in rows.column_names]
            columns["answer"] = hash_cells(rows, answers)
        columns["index"] = np.flatnonzero(usable) if index is None else np.array(index)[usable]
        return pa.table(columns | {"reason": pc.coalesce(*reasons)})

    def encode_now(self, rows: pa.Table) -> tuple[Examples, np.ndarray, pa.Array]:
        """For rows that are not cached: the examples, the usable ones, and every row's reason."""
        reasons = rows["reason"].combine_chunks()
        if (encoded := self.encode(rows)) is None:
            return Examples(pa.table({})), np.zeros(0, int), reasons
        found = encoded["reason"].combine_chunks()
        usable = np.flatnonzero(found.is_null())
        return Examples(encoded), usable, pc.replace_with_mask(reasons, reasons.is_null(), found)

    def fit(self, train: Rows) -> Stats:
        stats = self.preprocessor.stats | self.preprocessor.fit(train)
        if self.target:
            stats["target"] = stats["target"] | self.target.fit(train)
        return stats

    def collate(self, rows: Rows) -> Any:
        batch = self.preprocessor.collate(rows)
        if self.target and "label" in rows.examples:
            batch["label"] = self.target.collate(rows)
        return batch


def survey(preprocessor: Preprocessor, rows: pa.Table, settings: DataSettings) -> Stats:
    """The form of the usable rows. `notes` are for the data report."""
    inputs = [name for name in rows.column_names if name not in (*BOOKKEEPING, "label", "group")]
    stats: Stats = {"inputs": inputs, "notes": []}
    if preprocessor.has_target:
        target, stats["notes"] = survey_target(rows["label"], settings)
        stats["target"] = asdict(target)
    return stats | preprocessor.survey(rows)


def input_keys(rows: pa.Table, answers: tuple[str, ...]) -> np.ndarray:
    """A hash of what the model is given in each row."""
    skipped = (*BOOKKEEPING, *answers, "group", "time")
    return hash_cells(rows, [name for name in rows.column_names if name not in skipped])


def file_identity(file: dict[str, Any] | None) -> str | None:
    if not file:
        return None
    return xxhash.xxh3_64_hexdigest(file["bytes"]) if file["bytes"] else file["path"]


def hash_cells(rows: pa.Table, names: list[str]) -> np.ndarray:
    keys = np.zeros(len(rows), np.uint64)
    for name in names:
        if rows[name].type == pa.string():
            cells = rows[name].fill_null("").to_numpy(False)
            keys = keys * np.uint64(1_000_003) + pd.util.hash_array(cells, categorize=False)
    return keys


def make_request(
    preprocessor: Preprocessor,
    settings: DataSettings,
    stats: Stats | None = None,
    labelled: bool = True,
) -> Request:
    """The columns to read for training or, given a model's `stats`, those it was trained on."""
    named = {role: str(name) for role, name in settings.columns.items() if name is not None}
    ignore = settings.columns.get("ignore") or []
    optional = [*preprocessor.optional_roles, "id"]
    if stats is None:
        required = [*preprocessor.roles, *(role for role in (*optional, *BY_NAME) if role in named)]
        required += ["time"] if settings.split.by == "time" else []
    else:
        wanted = {*stats["inputs"], *["label"] * (labelled and "label" in preprocessor.roles)}
        required = [role for role in (*preprocessor.roles, *optional) if role in wanted]
        required += [role for role in stats["inputs"] if role.startswith(FEATURE)]
        required = [role for role in required if labelled or role not in preprocessor.answer_roles]
        optional = ["id"]
    optional += preprocessor.extra_roles
    sources = settings.path if isinstance(settings.path, list) else []
    mapped = settings.map or any(isinstance(item, dict) and "map" in item for item in sources)
    return Request(
        required={role: named.get(role, role.removeprefix(FEATURE)) for role in required},
        optional={role: named.get(role, role) for role in optional if role not in required},
        file_roles=dict(preprocessor.file_roles),
        features=preprocessor.uses_features and stats is None,
        ignore=[str(name) for name in (ignore if isinstance(ignore, list) else [ignore])],
        in_file=not mapped,
        habits=copy.deepcopy(stats["habits"]) if stats else {},
        typed=("time",) if "label" in preprocessor.answer_roles else ("time", "label"),
        shared_role=preprocessor.shared_role,
        layout=preprocessor.layout,
        plain_text=preprocessor.plain_text if labelled else "lines",
        passage_characters=preprocessor.passage_characters,
    )
