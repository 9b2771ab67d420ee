"""Keeps a stream from training on its held-out rows, on their copies and on their groups."""

import numpy as np
import pyarrow as pa

from ..preparation.lineage import are_held_out
from ..preparation.prepare import Prepared
from ..preparation.splits import TEST, VALIDATION
from ..preprocessing.encoding import file_identity, hash_cells, input_keys, input_names
from ..sources.base import is_left_out
from ..sources.cells import FILE, to_names, with_column


class HeldOut:
    """`before` has the hashes of the rows that the runs of `init_from` held out."""

    def __init__(self, head: Prepared, before: dict[str, np.ndarray]) -> None:
        self.before = before
        self.answer_roles = head.encoder.preprocessor.answer_roles
        self.shared_role = head.identities.request.shared_role
        self.columns = head.source.column_names
        index = head.examples.column("index").to_numpy()
        rows = head.source.take(index[np.isin(head.splits, (VALIDATION, TEST))])
        rows = _with_file_identities(rows)
        self.inputs = input_keys(rows, self.answer_roles)
        self.groups = self._groups(rows)
        # Hashing every column is slow, so the most varied one rules out most rows first.
        cells = {name: hash_cells(rows, [name]) for name in input_names(rows, self.answer_roles)}
        self.varied = sorted(cells, key=lambda name: len(np.unique(cells[name])))[-1:]
        self.varied_cells = hash_cells(rows, self.varied)

    def drop(self, rows: pa.Table) -> pa.Table:
        """Returns the others, less those that the user left out. They get the head's columns."""
        absent = pa.nulls(len(rows), pa.string())
        rows = pa.table({n: rows[n] if n in rows.column_names else absent for n in self.columns})
        named = _with_file_identities(rows)
        held = np.isin(hash_cells(named, self.varied), self.varied_cells)
        held[held] = np.isin(input_keys(named.filter(held), self.answer_roles), self.inputs)
        for ours, theirs in zip(self._groups(named), self.groups, strict=True):
            held |= np.isin(ours, theirs)
        held |= are_held_out(rows, self.before)
        # A faulty row stays, so that it is reported.
        held &= rows["reason"].is_null().to_numpy(False)
        return rows.filter(~(held | is_left_out(rows["reason"])))

    def _groups(self, rows: pa.Table) -> list[np.ndarray]:
        """Hashes each row's shared file and its group."""
        keys = []
        if self.shared_role:
            keys.append(hash_cells(rows, [self.shared_role]))
        if "group" in rows.column_names:
            keys.append(hash_cells(pa.table({"group": to_names(rows["group"])}), ["group"]))
        return keys


def _with_file_identities(rows: pa.Table) -> pa.Table:
    for name in [name for name in rows.column_names if rows[name].type == FILE]:
        cells = [file_identity(file) for file in rows[name].to_pylist()]
        rows = with_column(rows, name, pa.array(cells, pa.string()))
    return rows
