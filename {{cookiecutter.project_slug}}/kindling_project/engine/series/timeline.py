"""Lays out the rows of one or many series by time, in one array. Every window is a view of it."""

import numpy as np

from ..errors import UserError
from ..preparation.splits import DROPPED, SPLITS
from .inputs import DAY, MONTH


def usual_step(series: np.ndarray, times: np.ndarray, dates: bool) -> float:
    """Returns the median time between a series' neighbouring rows. Months have a mean length."""
    order = np.lexsort((times, series))
    gaps = np.diff(times[order])[np.diff(series[order]) == 0]
    if (gaps == 0).sum() > max(2, 0.05 * len(gaps)):
        raise UserError(
            f"{(gaps == 0).sum():,} rows repeat an earlier row's time. If the file holds several "
            "series, name the column that tells them apart in data.columns.series. To average "
            "such rows, set preprocessor.step."
        )
    if not gaps.any():
        raise UserError("No series has two different times. Check data.columns.time and .series.")
    step = float(np.quantile(gaps[gaps > 0], 0.5, method="lower"))
    months = round(step / MONTH)
    near_whole_months = months > 0 and abs(step - months * MONTH) < 3 * DAY
    if dates and near_whole_months and (gaps % (7 * DAY)).any():  # Whole weeks are not months.
        return months * MONTH
    return step


class Timeline:
    """The values of all series on one regular grid.

    `values` is [slots, columns], with a slot for each step of each series and NaN where unknown.
    `slot` gives each row's slot. Rows that fall in one slot are averaged. `margin` empty slots lie
    around each series. Longer gaps shrink to that length, which no window can span.
    """

    def __init__(
        self, series: np.ndarray, times: np.ndarray, values: np.ndarray, step: float, margin: int
    ) -> None:
        order = np.lexsort((times, series))
        begins = np.append(True, np.diff(series[order]) != 0)
        self.series = np.empty(len(order), int)
        self.series[order] = begins.cumsum() - 1
        start_times = times[order][begins]
        steps = np.round((times[order] - start_times[self.series[order]]) / step)
        moves = np.diff(steps, prepend=0).astype(int)
        self.gaps = int((moves[~begins] - 1).clip(0).sum())
        self.repeats = int((moves[~begins] == 0).sum())
        self.slot = np.empty(len(order), int)
        self.slot[order] = np.where(begins, margin + 1, moves.clip(0, margin + 1)).cumsum()
        slots = self.slot.max() + margin + 1
        if slots - margin * begins.sum() > max(10**6, 20 * len(order)):
            raise UserError(
                f"At a step of {step:g}, almost all times are missing. Raise preprocessor.step."
            )
        self.values = np.empty((slots, values.shape[1]), np.float32)
        with np.errstate(invalid="ignore"):
            for column, row_values in zip(self.values.T, values.T, strict=True):
                known = np.bincount(self.slot, ~np.isnan(row_values), slots)
                column[:] = np.bincount(self.slot, np.nan_to_num(row_values), slots) / known

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Returns a copy of the windows that begin at `starts`, as [windows, length, columns]."""
        return np.lib.stride_tricks.sliding_window_view(self.values, length, 0).mT[starts]

    def targets(self, splits: np.ndarray, lookback: int, horizon: int, outputs: int) -> np.ndarray:
        """Counts, for each row, the known targets of the window whose forecast starts at it.

        The count is 0 if the targets would pass the end of the row's split, or if too little
        history comes before them.
        """
        order = np.lexsort((splits, self.slot))
        if ((np.diff(splits[order]) < 0) & (np.diff(self.series[order]) == 0)).any():
            raise UserError(
                "In each series, validation rows must come after the training rows, and test rows "
                "after both. Keep data.split.by=time, or give the later rows as data.test_path."
            )
        # A segment is one split of one series, and `last` is its last slot.
        segment = self.series * len(SPLITS) + splits
        last = np.zeros(segment.max() + 1, int)
        np.maximum.at(last, segment, self.slot)
        # A slot that is shared with a later split holds that split's values too, so it is excluded.
        shared = order[:-1][(np.diff(self.slot[order]) == 0) & (np.diff(splits[order]) > 0)]
        last[segment[shared]] = self.slot[shared] - 1
        known = (~np.isnan(self.values[:, :outputs])).sum(1)
        targets_before = np.append(0, known.cumsum())
        steps_before = np.append(0, (known > 0).cumsum())
        history = steps_before[self.slot] - steps_before[self.slot - lookback]
        enough_history = 2 * history >= min(lookback, horizon)
        fits = (self.slot + horizon - 1 <= last[segment]) & enough_history
        fits[order[:-1][np.diff(self.slot[order]) == 0]] = False  # Each slot has only one window.
        counts = (targets_before[self.slot + horizon] - targets_before[self.slot]) * fits
        for split, name in enumerate(SPLITS[:DROPPED]):
            if (splits == split).any() and not counts[splits == split].any():
                raise UserError(
                    f"No {name} window fits: it needs {horizon} steps there, and a history. "
                    "Lower preprocessor.horizon, or change the fractions in data.split."
                )
        return counts
