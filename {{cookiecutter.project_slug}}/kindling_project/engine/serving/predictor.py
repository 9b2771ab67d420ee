"""Predicts the rows of several requests at once. No request changes another's answer."""

import base64
import binascii
import copy
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..preprocessing.encoding import Encoder
from ..runs.predicting import check_can_predict
from ..runs.trained import Record, TrainedModel
from ..sources.base import REASON, Observed, Part, add_reason
from ..sources.cells import FILE, concatenate, with_column
from ..sources.names import column_key
from ..sources.records import from_records
from ..sources.standard import read_rows

NOT_A_FILE = "send the file's content in base64, and not a path or an address"


class Predictor:
    def __init__(self, model: TrainedModel) -> None:
        check_can_predict(model.task)
        self.model = model
        #: None means that the run's own code reads its rows, from a file.
        self.source = model.find_source([{}]) if model.preprocessor else None
        #: The columns that a row needs, and those of them that hold files.
        self.columns: list[str] = []
        self.file_columns: list[str] = []
        if self.source:
            request = self.source.request
            self.encoder = Encoder(self.source.preprocessor, model.stats, predicting=True)
            self.columns = list(request.required.values()) if request.in_file else []
            self.file_columns = [request.columns[role] for role in request.file_roles]

    def predict(self, requests: list[list[Record]]) -> list[list[Record]]:
        if not self.source:
            return [self.model.predict(rows).to_pylist() for rows in requests]
        request = self.source.request
        requests = [list(map(self._checked, rows)) for rows in requests]
        if request.needs_all_rows:
            return [self._predict([rows]).to_pylist() for rows in requests]
        # How numbers and dates are spelt is inferred from the rows that are read together.
        cells = (cell for rows in requests for row in rows for cell in row.values())
        is_plain = all(isinstance(cell, str | bytes) for cell in cells)
        is_plain = is_plain and not any(map(request.is_typed, request.required))
        is_plain = is_plain and len({tuple(row) for rows in requests for row in rows}) == 1
        merged = [[row for rows in requests for row in rows]] if is_plain else requests
        results = iter(self._predict(merged).to_pylist())
        answers = [[next(results) for _ in rows] for rows in requests]
        for rows, own in zip(requests, answers, strict=True):
            for number, (row, answer) in enumerate(zip(rows, own, strict=True)):
                has_id = column_key(request.columns.get("id", "id")) in map(column_key, row)
                answer["row"] = answer["row"] if has_id else str(number)
        return answers

    def _checked(self, given: Record) -> Record:
        """Returns a row with its files decoded, and with a reason if it cannot be used."""
        assert self.source is not None
        request = self.source.request
        spellings = {column_key(name): name for name in [*request.columns.values(), *self.columns]}
        row = {
            spellings.get(column_key(name), name): cell
            for name, cell in given.items()
            if not name.startswith("\0")
        }
        for role, name in request.columns.items():  # A role's name may stand for its column.
            if role in row and role not in request.columns.values():
                row[name] = row.pop(role)
        for name in filter(request.is_file_column, list(row)):
            row[name] = _content(row[name])
            if row[name] is None:
                row[REASON] = f"{name}: {NOT_A_FILE}"
        present = {column_key(name) for name in row}
        for name in self.columns:
            key = column_key(name)
            if key not in present and key.partition(".")[0] not in present:  # It may be nested.
                row |= {name: None, REASON: row.get(REASON) or f"missing {name}"}
        return row

    def _predict(self, groups: list[list[Record]]) -> pa.Table:
        assert self.source is not None
        observed = Observed()
        tables: list[pa.Table] = []
        for rows in groups:
            request = replace(
                self.source.request, dialect=copy.deepcopy(self.source.request.dialect)
            )
            read = partial(from_records, rows, len(rows), request.native_columns)
            part = Part("the request", read, state=None)
            tables += read_rows([part], request, self.source.settings, observed=observed)
        table = tables[0] if len(tables) == 1 else concatenate(tables)
        for name in (name for name in table.column_names if table[name].type == FILE):
            is_path = pc.struct_field(table[name], "bytes").is_null()  # Nothing may open it.
            table = with_column(table, "reason", add_reason(table["reason"], is_path, NOT_A_FILE))
        encoded = self.encoder.encode_now(table)
        predictions = self.model.predict_piece(self.encoder, encoded, predicting=True)
        predictions = predictions.add_column(0, "row", table["row"])
        return pa.concat_tables(self.model.finish(iter([predictions]), observed))


def _content(cell: Any) -> bytes | None:
    """Takes an upload's bytes, base64 or a data URL."""
    if isinstance(cell, str):
        try:
            cell = base64.b64decode(cell.rpartition("base64,")[2], validate=True)
        except (binascii.Error, ValueError):
            return None
    return cell if cell and isinstance(cell, bytes) else None
