"""Keeps a stream from training on its held-out rows, on their copies and on their groups."""

import numpy as np
import pyarrow as pa

from ..preparation.lineage import are_held_out
from ..preparation.prepare import Prepared
from ..preparation.splits import TEST, VALIDATION
from ..preprocessing.encoding import file_identity, hash_cells, input_keys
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
        self.identities = self._identities(rows)

    def drop(self, rows: pa.Table) -> pa.Table:
        """Returns the others, less those that the user left out. They get the head's columns."""
        absent = pa.nulls(len(rows), pa.string())
        rows = pa.table({n: rows[n] if n in rows.column_names else absent for n in self.columns})
        pairs = zip(self._identities(rows), self.identities, strict=True)
        held = np.any([np.isin(ours, theirs) for ours, theirs in pairs], axis=0)
        held |= are_held_out(rows, self.before)
        # A faulty row stays, so that it is reported.
        held &= rows["reason"].is_null().to_numpy(False)
        return rows.filter(~(held | is_left_out(rows["reason"])))

    def _identities(self, rows: pa.Table) -> list[np.ndarray]:
        """Hashes each row's input, shared file and group, by which held-out rows are recognised."""
        files = [name for name in rows.column_names if rows[name].type == FILE]
        for name in files:
            cells = [file_identity(file) for file in rows[name].to_pylist()]
            rows = with_column(rows, name, pa.array(cells, pa.string()))
        keys = [input_keys(rows, self.answer_roles)]
        if self.shared_role:
            keys.append(hash_cells(rows, [self.shared_role]))
        if "group" in rows.column_names:
            keys.append(hash_cells(pa.table({"group": to_names(rows["group"])}), ["group"]))
        return keys
