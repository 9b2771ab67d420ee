"""Turns dates into numbers. export.py copies this file, so it imports nothing from the project."""

import numpy as np
import pandas as pd


def date_parts(dates: pd.DatetimeIndex) -> list[np.ndarray]:
    """Returns the days since 1970, the month, the day, the weekday and the hour."""
    days = (dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    parts = days, dates.month, dates.day, dates.day_of_week, dates.hour
    return [np.asarray(part, float) for part in parts]
