"""Turns times into dates, and into a model's inputs.

A time is in seconds since 1970. In a series of business days, it counts only those days.
export.py copies this file, so it imports nothing from the project.
"""

from typing import Any

import numpy as np
import pandas as pd

DAY = 86400
MONTH = 365.2425 * DAY / 12
YEAR = 12 * MONTH


def days_of(times: np.ndarray) -> np.ndarray:
    return np.nan_to_num(times // DAY).astype(np.int64).astype("datetime64[D]")


def to_business_time(times: np.ndarray) -> np.ndarray:
    return np.busday_count(np.datetime64(0, "D"), days_of(times)) * DAY + times % DAY


def _real_times(times: np.ndarray, stats: dict[str, Any]) -> np.ndarray:
    if not stats.get("business_days"):
        return times
    days = np.busday_offset(np.datetime64(0, "D"), (times // DAY).astype(np.int64))
    return days.astype(np.int64) * DAY + times % DAY


def _dates(times: np.ndarray, stats: dict[str, Any]) -> pd.DatetimeIndex:
    milliseconds = (_real_times(times, stats) * 1000).round()
    return pd.to_datetime(milliseconds, unit="ms", utc=stats.get("zoned", False))


def spelt_times(times: np.ndarray, stats: dict[str, Any]) -> list[float] | list[str]:
    """Returns the times as numbers or as ISO dates."""
    return [date.isoformat() for date in _dates(times, stats)] if stats["dates"] else times.tolist()


def future_times(
    time: float, stats: dict[str, Any], first_step: int = 1
) -> list[float] | list[str]:
    """Returns the times of a forecast that begins `first_step` steps after `time`."""
    step, ahead = stats["step"], first_step + np.arange(stats["horizon"])
    months = round(step / MONTH)
    if not (stats["dates"] and months and abs(step / MONTH - months) < 1e-9):
        return spelt_times(time + step * ahead, stats)
    [date] = _dates(np.array([time]), stats)
    offset = pd.offsets.MonthEnd if date.is_month_end else lambda n: pd.DateOffset(months=n)
    return [(date + offset(months * number)).isoformat() for number in ahead.tolist()]


def calendar_features(first_times: np.ndarray, stats: dict[str, Any]) -> np.ndarray:
    """Returns [windows, horizon, features] for the forecasts that begin at these times.

    Each of the series' cycles, such as the day, gives sines and cosines of its phase.
    """
    times = _real_times(first_times[:, None] + stats["step"] * np.arange(stats["horizon"]), stats)
    features = [np.zeros((*times.shape, 0))]
    for period, count in stats.get("cycles", []):
        phases = times // DAY % 7 / 7 if period == 7 * DAY else times % period / period
        angles = 2 * np.pi * phases[..., None] * np.arange(1, count + 1)
        features += [np.sin(angles), np.cos(angles)]
    return np.concatenate(features, 2, dtype=np.float32)
