"""Steps through dates as a series does: by business days or by months, with or without a zone.

A time is in seconds since 1970. In a series of business days, it counts only those days.
"""

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ..preprocessing.rows import Stats
from ..sources import cells
from ..sources.cells import Cells
from .timeline import DAY, MONTH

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


def _days(times: np.ndarray) -> np.ndarray:
    return np.nan_to_num(times // DAY).astype(np.int64).astype("datetime64[D]")


def is_weekend(times: np.ndarray) -> np.ndarray:
    return ~np.is_busday(_days(times))


def to_business_time(times: np.ndarray) -> np.ndarray:
    return np.busday_count(np.datetime64(0, "D"), _days(times)) * DAY + times % DAY


def _dates(times: np.ndarray, stats: Stats) -> pd.DatetimeIndex:
    if stats.get("business_days"):
        days = np.busday_offset(np.datetime64(0, "D"), (times // DAY).astype(np.int64))
        times = days.astype(np.int64) * DAY + times % DAY
    return pd.to_datetime((times * 1000).round(), unit="ms", utc=stats.get("zoned", False))


def spelt_times(times: np.ndarray, stats: Stats) -> np.ndarray | list[str]:
    """Returns the times as numbers or as ISO dates."""
    return [date.isoformat() for date in _dates(times, stats)] if stats["dates"] else times


def next_times(times: np.ndarray, stats: Stats) -> np.ndarray | list[str]:
    """Returns the time one step after each of `times`, as a number or an ISO date."""
    step = stats["step"]
    months = round(step / MONTH)
    if not (stats["dates"] and months and abs(step / MONTH - months) < 1e-9):
        return spelt_times(times + step, stats)
    dates = _dates(times, stats)
    later = dates + pd.DateOffset(months=months)
    later = later.where(~dates.is_month_end, later + pd.offsets.MonthEnd(0))
    return [date.isoformat() for date in later]
