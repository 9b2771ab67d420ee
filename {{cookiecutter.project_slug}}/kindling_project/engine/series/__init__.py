"""Time series. Only a project with forecasting has this folder."""

from .columns import column_names
from .forecasts import fit_blend, forecast_rows, model_sizes, takes_ahead
from .scoring import drawings, error_sums, errors_in_units, in_units, mean_errors
from .windows import Windowing

__all__ = [
    "Windowing",
    "column_names",
    "drawings",
    "error_sums",
    "errors_in_units",
    "fit_blend",
    "forecast_rows",
    "in_units",
    "mean_errors",
    "model_sizes",
    "takes_ahead",
]
