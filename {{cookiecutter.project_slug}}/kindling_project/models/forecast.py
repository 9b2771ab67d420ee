"""Forecasters that are shared by all columns and series.

The linear one standardises each window by its own mean and deviation, and scales the forecast back.
So it copes with levels that training never reached (Kim et al., 2022; Zeng et al., 2023).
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


class BlendedForecaster(nn.Module):
    """Gives three forecasts [rows, horizon, outputs, 3], and the widths of an interval [..., 2].

    The forecasts are a linear map's, a network's, and the same steps of the last season. The task
    blends them by their validation errors, so data that suits a simple one is not overfitted.

    The network corrects the linear forecast one step at a time. `ahead` [rows, horizon, inputs] has
    what is known of those steps: the calendar, and the columns of `preprocessor.known_future`.
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        columns: int,
        outputs: int,
        ahead: int,
        season: int,
        width: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.outputs, self.season = outputs, season
        self.linear = Forecaster(lookback, horizon, columns, outputs, 0, 0.0)
        self.recent = min(lookback, 24)
        self.past = nn.Linear(self.recent + 2, width)
        self.others = nn.Linear(3 * (columns - outputs) + 1, width)
        self.steps = nn.Linear(ahead + 3, width)
        self.step_embeddings = nn.Parameter(torch.zeros(horizon, width))
        self.column_embeddings = nn.Parameter(torch.zeros(outputs, width))
        self.network = nn.Sequential(
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Dropout(dropout),
            _zero_linear(width, 3),
        )

    def forward(self, history: Tensor, ahead: Tensor) -> tuple[Tensor, Tensor]:
        linear = self.linear(history)
        own, others = history[..., : self.outputs], history[..., self.outputs :]
        level = _mean(own)
        spread = (_mean((own - level).square()) + 1e-3).sqrt()
        seasonal = self._seasonal(own, level, linear.shape[1])

        recent = (own[:, -self.recent :] - level).nan_to_num()
        past = self.past(torch.cat([recent, level, spread], 1).mT)  # [rows, outputs, width]
        # The other columns give their means over three spans. There may be none, so a 1 is added.
        spans = [_mean(others[:, -count:]) for count in (1, 6, self.recent)]
        context = self.others(torch.cat([*spans, torch.ones_like(level[..., :1])], 2))
        guesses = torch.stack([linear.detach() - level, seasonal - level, linear.detach()], 3)
        known = ahead.nan_to_num()[:, :, None].expand(-1, -1, self.outputs, -1)
        hidden = self.steps(torch.cat([known, guesses], 3)) + self.step_embeddings[:, None]
        hidden = hidden + (past + context + self.column_embeddings)[:, None]
        corrections = self.network(hidden) * (spread + 0.1)[..., None]

        forecasts = torch.stack([linear, linear.detach() + corrections[..., 0], seasonal], 3)
        widths = nn.functional.softplus(4 * corrections[..., 1:]) * spread[..., None]
        return forecasts, widths + 1e-3

    def _seasonal(self, history: Tensor, level: Tensor, horizon: int) -> Tensor:
        """Repeats the last season, moved by how far its latest steps differ from the one before."""
        season = self.season
        last = history[:, -season:]
        values = torch.where(last.isnan(), level, last)
        span = min(history.shape[1] - season, max(1, season // 4))
        if span > 0 and season > 1:
            values = values + _mean(history[:, -span:] - history[:, -season - span : -season]) / 2
        return values[:, torch.arange(horizon, device=history.device) % season]


def _mean(values: Tensor) -> Tensor:
    """Returns the mean of the known values over time, or 0 if there is none."""
    known = ~values.isnan()
    total = torch.where(known, values, 0).sum(1, keepdim=True)
    return total / known.sum(1, keepdim=True).clamp(min=1)


def _zero_linear(inputs: int, outputs: int) -> nn.Module:
    """Returns a linear layer that starts at zero.

    Random weights would stay in the forecast as noise, wherever the data does not correct them.
    """
    layer = nn.Linear(inputs, outputs)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
