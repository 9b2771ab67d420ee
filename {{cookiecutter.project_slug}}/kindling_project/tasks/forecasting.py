"""The next `horizon` steps of one or many series, from the `lookback` steps before them.

Every column of numbers is forecast, unless a label column is named: then the others only help.
Losses and scores count in standard deviations of each series' training rows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor, nn

from ..engine.series.timeline import MONTH
from ..engine.series.windows import Windowing
from ..engine.sources.arrays import find_arrays
from ..engine.sources.base import FEATURE
from .base import Outputs, Task


class SeriesPreprocessor(Windowing):
    roles = ("time",)
    optional_roles = ("series", "label")
    answer_roles = ()
    layouts = (find_arrays,)


class Forecasting(Task):
    monitor = "mse"

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        sizes = {name: self.stats[name] for name in ("lookback", "horizon", "outputs")}
        self.names = [
            name.removeprefix(FEATURE) for name in self.stats["columns"][: sizes["outputs"]]
        ]
        self.loss = self.loss or nn.MSELoss()
        self.loss.reduction = "none"  # type: ignore[union-attr]
        return model(columns=len(self.stats["columns"]), **sizes)

    def step(self, batch: dict[str, Any]) -> Outputs:
        assert self.loss is not None
        known, future = ~batch["future"].isnan(), batch["future"].nan_to_num()
        forecast = self.model(batch["history"]).float()
        losses = (self.loss(forecast, future) * known).sum((1, 2))
        loss = losses.sum() / known.sum().clamp(min=1)
        if self.training:
            return {"loss": loss}
        errors = (torch.stack([forecast, _last_known(batch["history"], future)]) - future) * known
        # [rows, 5, outputs]: squared and absolute errors of the model and the baseline, and a count
        sums = torch.cat([errors.square().sum(2), errors.abs().sum(2), known.sum(1)[None]])
        return {
            "loss": loss,
            "losses": losses / known.sum((1, 2)).clamp(min=1),
            "sums": sums.transpose(0, 1),
            "cluster": batch["cluster"],
        }

    def score(self, outputs: Outputs) -> dict[str, Any]:
        return _errors(outputs["sums"].double().sum((0, 2)))

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        return dict(zip(self.names, map(_errors, outputs["sums"].double().sum(0).T), strict=True))

    def draw(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        """Each window's column with the largest error."""
        history, future = batch["history"], batch["future"]
        forecast, views = self.model(history), []
        worst = (forecast - future).square().nansum(1).argmax(1).tolist()
        for row, column in enumerate(worst):
            mean, deviation = batch["scales"][row, :, column].tolist()
            points = {}
            for name, own in {"history": history, "truth": future, "forecast": forecast}.items():
                values = (own[row, :, column] * deviation + mean).tolist()
                points[name] = list(enumerate(values, 1 - len(values) if own is history else 1))
            views.append({"title": self.names[column], "lines": points})
        return views

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Tensor]:
        history = torch.randn(rows, self.stats["lookback"], len(self.stats["columns"]))
        history[0, 0] = torch.nan
        return {"history": history}

    def portable(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"forecast": self.model(inputs["history"])}

    def predict(self, batch: dict[str, Any]) -> Outputs:
        """For each column its next values, the first of which is for the time `start`."""
        means, deviations = batch["scales"].transpose(1, 0, 2)[:, :, None]
        values = self.model(batch["history"]).float().cpu().numpy() * deviations + means
        ends = np.arange(len(values) + 1) * values.shape[1]
        lists = [
            pa.ListArray.from_arrays(ends, column.ravel()) for column in values.transpose(2, 0, 1)
        ]
        return {
            "prediction": pa.StructArray.from_arrays(lists, self.names),
            "start": self._next(batch["times"]),
        }

    def _next(self, times: np.ndarray) -> Any:
        step = self.stats["step"]
        if not self.stats["dates"]:
            return times + step
        dates = pd.to_datetime((times * 1000).round(), unit="ms")
        if abs(step / MONTH - (months := round(step / MONTH))) < 1e-9 and months:
            later = dates + pd.DateOffset(months=months)
            later = later.where(~dates.is_month_end, later + pd.offsets.MonthEnd(0))
        else:
            later = dates + pd.Timedelta(seconds=step)
        return [date.isoformat() for date in later]


def _last_known(history: Tensor, future: Tensor) -> Tensor:
    """The repeat-last baseline, in the shape of `future`."""
    history = history[..., : future.shape[2]]
    places = torch.arange(history.shape[1], device=history.device)[:, None] * ~history.isnan()
    return history.gather(1, places.argmax(1, keepdim=True)).nan_to_num().expand_as(future)


def _errors(sums: Tensor) -> dict[str, Any]:
    mse, baseline_mse, mae, baseline_mae = (sums[:4] / sums[4]).tolist()
    return {"mse": mse, "mae": mae, "baseline_mse": baseline_mse, "baseline_mae": baseline_mae}
