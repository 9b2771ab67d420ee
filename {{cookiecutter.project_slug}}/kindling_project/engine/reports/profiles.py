"""Describes each column of the training rows for the data report."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..pipeline import PreparedData
from ..preprocessing.rows import Rows
from ..sources import cells
from ..sources.base import BOOKKEEPING

MOST_ROWS = 50_000
MOST_COLUMNS = 200


def profiles(data: PreparedData) -> list[dict[str, object]]:
    prepared = data.prepared
    names = [name for name in prepared.source.column_names if name not in BOOKKEEPING]
    names = [name for name in names if prepared.source[name].type != cells.FILE][:MOST_COLUMNS]
    if not names:
        return []
    source, train = prepared.source.select(names), prepared.rows("train")
    index = Rows(prepared.examples, train[:: 1 + len(train) // MOST_ROWS]).array("index")
    # Taking rows from a large table at once would copy all of it.
    pieces, first = [], 0
    for batch in source.to_batches():
        pieces.append(batch.take(index[(index >= first) & (index < first + len(batch))] - first))
        first += len(batch)
    rows = pa.Table.from_batches(pieces)
    return [{"name": data.column_names.get(name, name)} | _profile(rows[name]) for name in names]


def _profile(column: pa.ChunkedArray) -> dict[str, object]:
    texts = cells.as_text(column)
    known = pc.utf8_slice_codeunits(texts.filter(~cells.is_missing(texts)), 0, 60)
    tally = pc.value_counts(known)
    values, counts = tally.field("values"), tally.field("counts").to_numpy()
    numbers, span = cells.to_numbers(values), ""
    if len(values) and cells.mostly(int(counts[np.isfinite(numbers)].sum()), len(known)):
        span = f"{np.nanmin(numbers):,.6g} to {np.nanmax(numbers):,.6g}"
    elif len(values) and (dates := cells.to_dates(values)).notna().all():
        span = f"{dates.min():%Y-%m-%d} to {dates.max():%Y-%m-%d}"
    commonest = [place for place in np.argsort(-counts, kind="stable")[:3] if counts[place] > 1]
    return {
        "missing": 1 - len(known) / max(1, len(column)),
        "distinct": len(values),
        "range": span,
        "commonest": [
            (
                values[place].as_py().replace(cells.LIST_MARK, " "),
                float(counts[place] / len(column)),
            )
            for place in commonest
        ],
    }
