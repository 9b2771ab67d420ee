"""Forecasts the next `horizon` steps of one or many series, from the `lookback` steps before them.

Every column of numbers is forecast. If a label column is named, the others only help to forecast
it. Losses and scores are in standard deviations of each series' training rows.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from ..engine import Columns, Outputs, series
from .base import Task


class SeriesPreprocessor(series.Windowing):
    """A batch has `history` [rows, lookback, columns] and `future` [rows, horizon, outputs].

    Both are standardised, and are NaN where a value is unknown. Override `collate` to augment them.
    """


class Forecasting(Task):
    monitor = "mse"
    scores_in_float32 = True  # Half precision would keep only three digits of a forecast.

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        if isinstance(self.loss, nn.Module):
            self.loss.reduction = "none"  # type: ignore[assignment]
        sizes = {name: self.stats[name] for name in ("lookback", "horizon", "outputs")}
        return model(columns=len(self.stats["columns"]), **sizes)

    def compute_losses(self, forecast: Tensor, future: Tensor) -> Tensor:
        """Returns a loss for each value. A `loss` in the config takes the place of the usual."""
        if self.loss is not None:
            return self.loss(forecast, future)
        return nn.functional.mse_loss(forecast, future, reduction="none")

    def step(self, batch: Columns) -> Outputs:
        known = ~batch["future"].isnan()
        future = batch["future"].nan_to_num()
        forecast = self.model(batch["history"]).float()
        losses = (self.compute_losses(forecast, future) * known).sum((1, 2))
        loss = losses.sum() / known.sum().clamp(min=1)
        if self.training:
            return {"loss": loss}
        errors = (forecast - future) * known
        baseline_errors = (repeat_last_known(batch["history"], future) - future) * known
        # Each of these is summed over the horizon, to the shape [rows, outputs].
        return {
            "loss": loss,
            "losses": losses / known.sum((1, 2)).clamp(min=1),
            "mse": errors.square().sum(1),
            "mae": errors.abs().sum(1),
            "baseline_mse": baseline_errors.square().sum(1),
            "baseline_mae": baseline_errors.abs().sum(1),
            "count": known.sum(1),
            "cluster": batch["cluster"],
        }

    def score(self, outputs: Outputs) -> dict[str, float]:
        return mean_errors(outputs, slice(None))

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        names = series.column_names(self.stats)
        return {name: mean_errors(outputs, column) for column, name in enumerate(names)}

    def predict(self, batch: Columns) -> Outputs:
        """Gives each column's next values. The first of them is for the time `start`."""
        means, deviations = batch["scales"].transpose(1, 0, 2)[:, :, None]
        values = self.model(batch["history"]).float().cpu().numpy() * deviations + means
        offsets = np.arange(len(values) + 1) * values.shape[1]
        columns = values.transpose(2, 0, 1)
        lists = [pa.ListArray.from_arrays(offsets, column.ravel()) for column in columns]
        return {
            "prediction": pa.StructArray.from_arrays(lists, series.column_names(self.stats)),
            "start": series.next_times(batch["times"], self.stats),
        }

    def draw(self, batch: Columns) -> list[Outputs]:
        """The report draws each window's column with the largest error."""
        history, future = batch["history"], batch["future"]
        forecast = self.model(history)
        worst_columns = (forecast - future).square().nansum(1).argmax(1).tolist()
        drawings = []
        for row, column in enumerate(worst_columns):
            mean, deviation = batch["scales"][row, :, column].tolist()
            lines = {}
            for name, own in {"history": history, "truth": future, "forecast": forecast}.items():
                values = (own[row, :, column] * deviation + mean).tolist()
                first_step = 1 - len(values) if name == "history" else 1
                lines[name] = list(enumerate(values, first_step))
            drawings.append({"title": series.column_names(self.stats)[column], "lines": lines})
        return drawings

    def example(self, preprocessor: series.Windowing, rows: int, length: int) -> dict[str, Tensor]:
        history = torch.randn(rows, self.stats["lookback"], len(self.stats["columns"]))
        history[0, 0] = torch.nan
        return {"history": history}

    def portable(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"forecast": self.model(inputs["history"])}


def repeat_last_known(history: Tensor, future: Tensor) -> Tensor:
    """Returns the baseline forecast, in the shape of `future`."""
    history = history[..., : future.shape[2]]
    steps = torch.arange(history.shape[1], device=history.device)[:, None] * ~history.isnan()
    return history.gather(1, steps.argmax(1, keepdim=True)).nan_to_num().expand_as(future)


def mean_errors(outputs: Outputs, columns: int | slice) -> dict[str, float]:
    count = outputs["count"][:, columns].sum()
    names = ("mse", "mae", "baseline_mse", "baseline_mae")
    return {name: float(outputs[name][:, columns].double().sum() / count) for name in names}
