"""Rows of one or many series, laid out by time in one array that every window is a view of."""

import numpy as np

from ..errors import UserError
from ..preparation.splits import DROPPED, SPLITS

DAY = 86400
MONTH = 365.2425 * DAY / 12


def usual_step(series: np.ndarray, times: np.ndarray, dates: bool) -> float:
    """The median time between a series' neighbouring rows. Months count by their mean length."""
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
    monthly = months and abs(step - months * MONTH) < 3 * DAY and (gaps % (7 * DAY)).any()
    return months * MONTH if dates and monthly else step


class Timeline:
    """`values` is [slots, columns], a slot for each step of each series, with NaN where unknown.

    `slot` gives each row's place. Rows that fall in one slot are averaged. `margin` empty slots lie
    around each series, and longer gaps shrink to that, so no window can span one.
    """

    def __init__(
        self, series: np.ndarray, times: np.ndarray, values: np.ndarray, step: float, margin: int
    ) -> None:
        order = np.lexsort((times, series))
        begins = np.append(True, np.diff(series[order]) != 0)
        self.series = np.empty(len(order), int)
        self.series[order] = begins.cumsum() - 1
        steps = np.round((times[order] - times[order][begins][self.series[order]]) / step)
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
            for column, own in zip(self.values.T, values.T, strict=True):
                known = np.bincount(self.slot, ~np.isnan(own), slots)
                column[:] = np.bincount(self.slot, np.nan_to_num(own), slots) / known

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """[windows, length, columns], copied only now."""
        return np.lib.stride_tricks.sliding_window_view(self.values, length, 0).mT[starts]

    def targets(self, splits: np.ndarray, lookback: int, horizon: int, outputs: int) -> np.ndarray:
        """For each row, the known targets of the window that starts to forecast at it.

        It is 0 if they would pass the end of the row's split, or if little comes before them.
        """
        order = np.lexsort((splits, self.slot))
        if ((np.diff(splits[order]) < 0) & (np.diff(self.series[order]) == 0)).any():
            raise UserError(
                "In each series, validation rows must come after the training rows, and test rows "
                "after both. Keep data.split.by=time, or give the later rows as data.test_path."
            )
        stretch = self.series * len(SPLITS) + splits
        last = np.zeros(stretch.max() + 1, int)
        np.maximum.at(last, stretch, self.slot)
        # A slot that a later split shares holds its values too.
        shared = order[:-1][(np.diff(self.slot[order]) == 0) & (np.diff(splits[order]) > 0)]
        last[stretch[shared]] = self.slot[shared] - 1
        known = (~np.isnan(self.values[:, :outputs])).sum(1)
        values = np.append(0, known.cumsum())
        steps = np.append(0, (known > 0).cumsum())
        history = steps[self.slot] - steps[self.slot - lookback]
        whole = (self.slot + horizon - 1 <= last[stretch]) & (2 * history >= min(lookback, horizon))
        whole[order[:-1][np.diff(self.slot[order]) == 0]] = False  # one window for each slot
        counts = (values[self.slot + horizon] - values[self.slot]) * whole
        for split, name in enumerate(SPLITS[:DROPPED]):
            if (splits == split).any() and not counts[splits == split].any():
                raise UserError(
                    f"No {name} window fits: it needs {horizon} steps there, and a history. "
                    "Lower preprocessor.horizon, or change the shares in data.split."
                )
        return counts
