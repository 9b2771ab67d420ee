"""Finds the calendar that a series follows, and the cycles and seasons that it may have."""

import numpy as np
import pyarrow.compute as pc

from ..preprocessing.rows import Stats
from ..sources import cells
from ..sources.cells import Cells
from .inputs import DAY, MONTH, YEAR, days_of

#: Matches the end of a time that names its zone. Dates in other formats are all given +00:00.
ZONE = r"[0-9]:[0-9.]+ ?(Z|[+-]([1-9][0-9]|0[1-9]|00:?[1-9])[0-9:]*)$"


def calendar_of(column: Cells, times: np.ndarray, step: float) -> Stats:
    """Says whether the series skip weekends, and whether their times have a zone."""
    stats = {}
    spans_weeks = times.max() - times.min() >= 21 * DAY
    if step == DAY and spans_weeks and not is_weekend(times).any():
        stats["business_days"] = True
    if cells.holds_text(column):
        has_zone = pc.any(pc.match_substring_regex(column, ZONE)).as_py()
    else:
        has_zone = getattr(column.type, "tz", None) is not None
    return stats | ({"zoned": True} if has_zone else {})


def is_weekend(times: np.ndarray) -> np.ndarray:
    return ~np.is_busday(days_of(times))


def cycles(stats: Stats, seconds: float) -> list[tuple[float, int]]:
    """Returns the length and the number of harmonics of each cycle that `seconds` of data show."""
    if not stats["dates"]:
        return []
    known = ((DAY, 6), (7 * DAY, 3), (YEAR, 4))
    return [(period, n) for period, n in known if 2 * stats["step"] < period <= seconds / 1.9]


def seasons(stats: Stats) -> list[int]:
    """Returns the numbers of steps after which a series may repeat itself."""
    if not stats["dates"]:
        return [4, 7, 12, 24, 52]
    week = (5 if stats.get("business_days") else 7) * DAY
    year = 12 * MONTH if stats["step"] > 27 * DAY else 52 * week
    counts = (round(period / stats["step"]) for period in (DAY, week, year))
    return [count for count in counts if 2 <= count <= 700]
