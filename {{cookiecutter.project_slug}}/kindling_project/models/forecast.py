"""A forecaster that is one linear map over time, shared by all columns and series.

Each window is standardised by its own mean and standard deviation, and the forecast is scaled back.
So the model copes with levels that training never reached (Kim et al., 2022; Zeng et al., 2023).
"""

import torch
from torch import Tensor, nn


class Forecaster(nn.Module):
    """Maps a history [rows, lookback, columns] to a forecast [rows, horizon, outputs].

    An unknown value is NaN. The first `outputs` columns are the targets, and the remaining columns
    correct the targets' forecasts. A `width` above 0 adds a perceptron beside the linear map. The
    perceptron needs more data.
    """

    def __init__(
        self, lookback: int, horizon: int, columns: int, outputs: int, width: int, dropout: float
    ) -> None:
        super().__init__()
        self.outputs = outputs
        self.linear = _zero_linear(lookback, horizon)
        self.mix = _zero_linear(columns - outputs, outputs) if columns > outputs else None
        self.perceptron = None
        if width:
            self.perceptron = nn.Sequential(
                nn.Linear(lookback, width),
                nn.GELU(),
                nn.Dropout(dropout),
                _zero_linear(width, horizon),
            )

    def forward(self, history: Tensor) -> Tensor:
        series = history.mT  # [rows, columns, lookback]
        known = ~series.isnan()
        count = known.sum(2, keepdim=True).clamp(min=1)
        mean = torch.where(known, series, 0).sum(2, keepdim=True) / count
        centred = torch.where(known, series - mean, 0)
        std = (centred.square().sum(2, keepdim=True) / count + 1e-5).sqrt()
        standardised = centred / std

        future = self.linear(standardised)  # [rows, columns, horizon]
        if self.perceptron is not None:
            future = future + self.perceptron(standardised)
        forecast = future[:, : self.outputs]
        if self.mix is not None:
            other_columns = future[:, self.outputs :]
            forecast = forecast + self.mix(other_columns.mT).mT
        return (forecast * std[:, : self.outputs] + mean[:, : self.outputs]).mT


def _zero_linear(inputs: int, outputs: int) -> nn.Module:
    """Returns a linear layer that starts at zero.

    Random weights would stay in the forecast as noise, wherever the data does not correct them.
    """
    layer = nn.Linear(inputs, outputs)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
