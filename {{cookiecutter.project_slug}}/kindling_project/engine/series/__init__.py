"""Time series. Only a project with forecasting has this folder."""

from .calendar import next_times
from .windows import Windowing, column_names

__all__ = ["Windowing", "column_names", "next_times"]
