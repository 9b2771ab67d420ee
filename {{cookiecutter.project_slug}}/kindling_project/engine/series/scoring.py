"""Measures and draws forecasts, beside those of repeating the last value and the last season."""

import numpy as np
import torch
from torch import Tensor

from ..modules.outputs import Outputs
from ..preprocessing.rows import Columns, Stats
from .columns import column_names


def _scales(batch: Columns, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the means and the deviations as [windows, 1, outputs], in the type of `like`."""
    scales = torch.as_tensor(batch["scales"]).to(like)
    return scales[:, :1], scales[:, 1:]


def in_units(values: Tensor, batch: Columns, stats: Stats) -> Tensor:
    """Undoes the scaling of [windows, horizon, outputs, 3], in float64 on the CPU."""
    values = values.cpu().double()
    means, deviations = _scales(batch, values)
    return values.mul(deviations[..., None]).add(means[..., None]).maximum(_floors(stats)[:, None])


def _floors(stats: Stats) -> Tensor:
    """A column that was never negative in training is not forecast to be."""
    never_negative = stats.get("never_negative", [False] * stats["outputs"])
    return torch.tensor([0.0 if flag else -torch.inf for flag in never_negative])


def error_sums(values: Tensor, batch: Columns, stats: Stats) -> Outputs:
    """Returns sums over each window's horizon, as [windows, outputs], and some over its outputs."""
    future = batch["future"]
    known, history = ~future.isnan(), batch["history"][..., : future.shape[2]]
    means, deviations = _scales(batch, future)
    values = values.maximum(((_floors(stats).to(means) - means) / deviations)[..., None])
    steps = torch.arange(history.shape[1], device=history.device)[:, None] * ~history.isnan()
    last = history.gather(1, steps.argmax(1, keepdim=True)).nan_to_num().expand_as(future)
    forecasts = {"": values[..., 0], "baseline_": last}
    if (season := stats.get("season", 1)) > 1:
        repeated = history[:, torch.arange(future.shape[1]) % season - season]
        forecasts["seasonal_"] = torch.where(repeated.isnan(), last, repeated)
    sums = {"count": known.sum(1), "count_by_step": known.sum(2)}
    for prefix, forecast in forecasts.items():
        errors = (forecast - future).abs().where(known, 0)
        sums[f"{prefix}mse"], sums[f"{prefix}mae"] = errors.square().sum(1), errors.sum(1)
        sums[f"{prefix}mae_in_units"] = (errors * deviations).sum(1)
        sums[f"{prefix}by_step"] = (errors * deviations).sum(2)
    if "ahead" in batch:
        sums["coverage"] = ((values[..., 1] <= future) & (future <= values[..., 2])).sum(1)
    return sums


def mean_errors(outputs: Outputs) -> dict[str, float]:
    names = [name for name in outputs if name.endswith(("mse", "mae", "units", "coverage"))]
    count = outputs["count"].sum()
    ordered = sorted(names, key=lambda name: (name.startswith(("baseline", "seasonal")), name))
    return {name: float(outputs[name].double().sum() / count) for name in ordered}


def errors_in_units(outputs: Outputs, stats: Stats) -> dict[str, dict[str, float]]:
    """Returns the mean absolute errors of each column, and of each stretch of the horizon."""
    titles = {"": "mae", "seasonal_": "one season ago", "baseline_": "the last value"}

    def means(key: str, count: str, places: np.ndarray) -> dict[str, float]:
        total = max(1, int(outputs[count][:, places].sum()))
        own = {title: outputs.get(prefix + key) for prefix, title in titles.items()}
        return {
            k: float(v[:, places].double().sum()) / total for k, v in own.items() if v is not None
        }

    rows = {
        name: means("mae_in_units", "count", np.array([column]))
        for column, name in enumerate(column_names(stats))
    }
    for steps in np.array_split(np.arange(stats["horizon"]), min(8, stats["horizon"])):
        span = " to ".join(dict.fromkeys(map(str, steps[[0, -1]] + 1)))
        rows[f"step {span} ahead"] = means("by_step", "count_by_step", steps)
    return rows


def drawings(values: Tensor, batch: Columns, stats: Stats) -> list[Outputs]:
    """Returns the lines of each window's column with the largest error, for the report."""
    means, deviations = _scales(batch, values)
    history, truth = (
        batch[name][..., : stats["outputs"]].cpu() * deviations + means
        for name in ("history", "future")
    )
    worst_columns = ((values[..., 0] - truth) / deviations).square().nansum(1).argmax(1).tolist()
    lines = {"history": history[:, -4 * stats["horizon"] :], "truth": truth}
    lines |= dict(zip(("forecast", "low", "high"), values.unbind(3), strict=True))
    return [
        {
            "title": column_names(stats)[column],
            "lines": {
                name: list(
                    enumerate(own[row, :, column].tolist(), 1 - own.shape[1] * (name == "history"))
                )
                for name, own in lines.items()
            },
        }
        for row, column in enumerate(worst_columns)
    ]
