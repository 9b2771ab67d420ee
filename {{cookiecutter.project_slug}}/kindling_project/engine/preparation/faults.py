"""Reports the rows that cannot be used, and stops the run if there are too many."""

from typing import TypedDict

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, listing
from ..settings import DataSettings
from ..sources.base import is_left_out, no_reason
from ..sources.cells import Cells

EXAMPLES = 20


class DroppedRows(TypedDict):
    """The rows that were dropped for one kind of reason."""

    reason: str
    #: How many such rows there are.
    rows: int
    #: The `row`, `file` and `reason` of the first few.
    examples: list[dict[str, str]]


def dropped_rows(rows: pa.Table, reasons: Cells) -> list[DroppedRows]:
    """Groups the dropped rows by their kind of reason, with the commonest kind first."""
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
    """Raises an error if a given split has so many faulty rows that they point to a mistake."""
    usable = no_reason(reasons)
    faulty = ~usable & ~is_left_out(reasons)
    for split in pc.unique(rows["split"]).to_pylist():
        in_split = pc.equal(rows["split"], split).to_numpy(False)
        faults = int((faulty & in_split).sum())
        good = int((usable & in_split).sum())
        # Even a small file may have two faulty rows, whatever fraction of it they are.
        always_allowed = 2 if good and settings.max_dropped else 0
        if faults > max(always_allowed, settings.max_dropped * (faults + good)):
            line = "  {:,} like row {row} of {file}: {reason}"
            kinds = dropped_rows(rows, pc.if_else(faulty & in_split, reasons, None))
            lines = [line.format(kind["rows"], **kind["examples"][0]) for kind in kinds]
            raise UserError(
                f"{faults:,} of {faults + good:,} {split} rows cannot be used:\n"
                + "\n".join(lines[:5])
                + "\nPut them right, or raise data.max_dropped to go on without them."
            )
    if not usable.any():
        raise UserError(f"No row is left: {listing(pc.unique(reasons).to_pylist(), 3)}.")
