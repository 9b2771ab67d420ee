"""A forecaster that is one linear map over time, shared by all columns and series.

Each window is scaled by its own mean and spread, and the forecast scaled back, so a level that
training never reached is no obstacle (Kim et al., 2022; Zeng et al., 2023).
"""

import torch
from torch import Tensor, nn


class Forecaster(nn.Module):
    """[rows, lookback, columns] with NaN for unknown, to [rows, horizon, outputs].

    It forecasts the first `outputs` columns, and the others correct those forecasts. `width` above
    0 adds a perceptron beside the linear map, which needs more data.
    """

    def __init__(
        self, lookback: int, horizon: int, columns: int, outputs: int, width: int, dropout: float
    ) -> None:
        super().__init__()
        self.outputs, self.linear = outputs, _from_zero(lookback, horizon)
        self.mix = _from_zero(columns - outputs, outputs) if columns > outputs else None
        self.perceptron = None
        if width:
            layers = nn.Linear(lookback, width), nn.GELU(), nn.Dropout(dropout)
            self.perceptron = nn.Sequential(*layers, _from_zero(width, horizon))

    def forward(self, history: Tensor) -> Tensor:
        series = history.mT
        known = ~series.isnan()
        count = known.sum(2, keepdim=True).clamp(min=1)
        mean = torch.where(known, series, 0).sum(2, keepdim=True) / count
        centred = torch.where(known, series - mean, 0)
        spread = (centred.square().sum(2, keepdim=True) / count + 1e-5).sqrt()
        future = self.linear(scaled := centred / spread)
        if self.perceptron is not None:
            future = future + self.perceptron(scaled)
        own = future[:, : self.outputs]
        if self.mix is not None:
            own = own + self.mix(future[:, self.outputs :].mT).mT
        return (own * spread[:, : self.outputs] + mean[:, : self.outputs]).mT


def _from_zero(inputs: int, outputs: int) -> nn.Module:
    """Random weights would stay in the forecast as noise, where the data does not correct them."""
    layer = nn.Linear(inputs, outputs)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
