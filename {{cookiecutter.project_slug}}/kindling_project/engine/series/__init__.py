"""Time series. Only a project with forecasting has this folder."""

from .windows import Windowing, column_names, next_times

__all__ = ["Windowing", "column_names", "next_times"]
