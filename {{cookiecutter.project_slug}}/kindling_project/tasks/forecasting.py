"""Forecasts the next `horizon` steps of one or many series, from the `lookback` steps before them.

Every column of numbers is forecast. If a label column is named, the others only help to forecast
it. Losses and most scores are in standard deviations of each series' training rows.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..engine import Columns, Outputs, series
from .base import Task

#: The calibration uses about this many values of each validation window.
SAMPLED_VALUES = 1024


class SeriesPreprocessor(series.Windowing):
    """A batch has `history` [rows, lookback, columns] and `future` [rows, horizon, outputs].

    Both are standardised, and are NaN where a value is unknown. Override `collate` to augment them.
    """


class Forecasting(Task):
    """Its model gives a forecast, or several with the widths of an interval."""

    monitor = "mse"
    scores_in_float32 = True  # Half precision would keep only three digits of a forecast.
    keeps_breakdown_order = True

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        if isinstance(self.loss, nn.Module):
            self.loss.reduction = "none"  # type: ignore[assignment]
        forecaster = model(**series.model_sizes(self.stats, model))
        self.takes_ahead = series.takes_ahead(forecaster)
        return forecaster

    def forward(self, batch: Columns) -> tuple[Tensor, Tensor]:
        """Returns forecasts [rows, horizon, outputs, parts], and widths, which may be NaN."""
        if self.takes_ahead:
            return self.model(batch["history"], batch["ahead"])
        forecast = self.model(batch["history"])[..., None]
        return forecast, torch.full_like(forecast, torch.nan).expand(-1, -1, -1, 2)

    def blend(self, forecasts: Tensor, widths: Tensor) -> Tensor:
        """Returns [rows, horizon, outputs, 3]: the forecast, and the ends of its 80% interval."""
        weights = self.calibration.get("weights", [0.5, 0.5, 0] if self.takes_ahead else [1.0])
        forecast = forecasts @ forecasts.new_tensor(weights)
        below, above = (self.calibration.get("stretch", 1.0) * widths).unbind(3)
        return torch.stack([forecast, forecast - below, forecast + above], 3)

    def compute_losses(self, forecast: Tensor, future: Tensor) -> Tensor:
        """Returns a loss for each value. A `loss` in the config takes the place of the usual."""
        if self.loss is not None:
            return self.loss(forecast, future)
        return nn.functional.mse_loss(forecast, future, reduction="none")

    def step(self, batch: Columns) -> Outputs:
        known, future = ~batch["future"].isnan(), batch["future"].nan_to_num()
        forecasts, widths = (each.float() for each in self(batch))
        count = known.sum().clamp(min=1)
        if self.training:
            losses = self.compute_losses(forecasts[..., 0], future)
            if self.takes_ahead:  # The network's forecast and its interval have their own losses.
                errors = future - forecasts[..., 1]
                own = self.loss or nn.SmoothL1Loss(reduction="none", beta=0.3)
                losses = losses + own(forecasts[..., 1], future) + interval_losses(errors, widths)
            return {"loss": (losses * known).sum() / count}

        values = self.blend(forecasts, widths)
        losses = (self.compute_losses(values[..., 0], future) * known).sum((1, 2))
        outputs = {"loss": losses.sum() / count, "losses": losses / known.sum((1, 2)).clamp(min=1)}
        outputs |= series.error_sums(values, batch, self.stats) | {"cluster": batch["cluster"]}
        if self.takes_ahead and self.trainer.state.fn == "fit":
            columns = slice(max(1, SAMPLED_VALUES // future.shape[1]))
            sample = {"forecasts": forecasts, "widths": widths, "future": batch["future"]}
            outputs |= {name: each[:, :, columns] for name, each in sample.items()}
        return outputs

    def calibrate(self, outputs: Outputs) -> dict[str, object]:
        if "forecasts" not in outputs:
            return {}
        return series.fit_blend(outputs["forecasts"], outputs["widths"], outputs["future"])

    def score(self, outputs: Outputs) -> dict[str, float]:
        if "forecasts" not in outputs:
            return series.mean_errors(outputs)
        # In training, the blend has just been fitted, so the errors are worked out again.
        values = self.blend(outputs["forecasts"], outputs["widths"])
        errors = values[..., 0] - outputs["future"]
        return {"mse": errors.square().nanmean().item(), "mae": errors.abs().nanmean().item()}

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        return series.errors_in_units(outputs, self.stats)

    def in_units(self, batch: Columns) -> Tensor:
        return series.in_units(
            self.blend(*(each.float() for each in self(batch))), batch, self.stats
        )

    def predict(self, batch: Columns) -> Outputs:
        return series.forecast_rows(self.in_units(batch), batch, self.stats)

    def draw(self, batch: Columns) -> list[Outputs]:
        return series.drawings(self.in_units(batch), batch, self.stats)

    def example(self, preprocessor: series.Windowing, rows: int, length: int) -> dict[str, Tensor]:
        sizes = series.model_sizes(self.stats)
        inputs = {"history": torch.randn(rows, sizes["lookback"], sizes["columns"])}
        inputs["history"][0, 0] = torch.nan
        if self.takes_ahead:
            inputs["ahead"] = torch.randn(rows, sizes["horizon"], sizes["ahead"])
        return inputs

    def portable(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        values = self.blend(*self(inputs)).unbind(3)
        return dict(
            zip(("forecast", "low", "high")[: 3 if self.takes_ahead else 1], values, strict=False)
        )


def interval_losses(errors: Tensor, widths: Tensor) -> Tensor:
    """Returns the pinball losses that make the widths reach the errors' 10% and 90% quantiles."""
    beyond = torch.stack([-errors, errors], 3).detach() - widths
    return torch.maximum(0.9 * beyond, -0.1 * beyond).sum(3)
