"""The rows that cannot be used. A few are listed, and many stop the run."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, listing
from ..settings import DataSettings
from ..sources.base import is_left_out, no_reason
from ..sources.cells import Cells

EXAMPLES = 20


def dropped_rows(rows: pa.Table, reasons: Cells) -> list[dict[str, Any]]:
    """For each kind of reason, commonest first: how many rows have it, and a few of them."""
    table = rows.select(["row", "file"]).append_column("reason", reasons).filter(reasons.is_valid())
    kinds = pc.replace_substring_regex(table["reason"], r"(?s)^((left out: )?[^:]*).*", r"\1")
    tally = sorted(pc.value_counts(kinds).to_pylist(), key=lambda item: -item["counts"])
    return [
        {
            "reason": item["values"],
            "rows": item["counts"],
            "examples": table.filter(pc.equal(kinds, item["values"]))[:EXAMPLES].to_pylist(),
        }
        for item in tally
    ]


def check_dropped(rows: pa.Table, reasons: Cells, settings: DataSettings) -> None:
    """A few faulty rows are dropped. Many, in any split that was given, point to a mistake."""
    usable = no_reason(reasons)
    faulty = ~usable & ~is_left_out(reasons)
    for split in pc.unique(rows["split"]).to_pylist():
        given = pc.equal(rows["split"], split).to_numpy(False)
        faults, good = int((faulty & given).sum()), int((usable & given).sum())
        slips = 2 if good and settings.max_dropped else 0  # which a small file may have too
        if faults > max(slips, settings.max_dropped * (faults + good)):
            line = "  {:,} like row {row} of {file}: {reason}"
            kinds = dropped_rows(rows, pc.if_else(faulty & given, reasons, None))
            lines = [line.format(kind["rows"], **kind["examples"][0]) for kind in kinds]
            raise UserError(
                f"{faults:,} of {faults + good:,} {split} rows cannot be used:\n"
                + "\n".join(lines[:5])
                + "\nPut them right, or raise data.max_dropped to go on without them."
            )
    if not usable.any():
        raise UserError(f"No row is left: {listing(pc.unique(reasons).to_pylist(), 3)}.")
