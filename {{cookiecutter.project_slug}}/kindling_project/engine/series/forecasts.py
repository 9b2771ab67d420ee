"""Blends a model's forecasts, fits their intervals, and lays them out as a table."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from ..errors import UserError
from ..preprocessing.rows import Columns, Stats
from .columns import input_names
from .inputs import future_times

COVERAGE = 0.8
MOST_VALUES = 200_000


def takes_ahead(model: nn.Module) -> bool:
    return "ahead" in inspect.signature(model.forward).parameters


def model_sizes(stats: Stats, model: Callable[..., nn.Module] | None = None) -> dict[str, int]:
    """Returns the sizes of the data. With a `model`, `ahead` and `season` only if it takes them."""
    sizes = {name: stats[name] for name in ("lookback", "horizon", "outputs")}
    sizes["columns"] = len(input_names(stats))
    if model and "ahead" not in inspect.signature(model).parameters:
        if stats.get("known"):
            raise UserError("This model cannot use preprocessor.known_future. Leave that out.")
        return sizes
    if model and "known" not in stats:
        raise UserError("This model needs preprocessor.all_inputs=true.")
    ahead = len(stats.get("known", ())) + sum(2 * count for _, count in stats.get("cycles", ()))
    return sizes | {"ahead": ahead, "season": stats.get("season", 1)}


def fit_blend(forecasts: Tensor, widths: Tensor, future: Tensor) -> dict[str, object]:
    """Returns the `weights` of the best blend, and the `stretch` that its interval needs.

    `forecasts` is [..., parts], `widths` is [..., 2], and `future` is NaN where unknown.
    """
    known = (~future.isnan()).flatten().nonzero()[:, 0]
    known = known[torch.randperm(len(known), generator=torch.Generator().manual_seed(0))]
    known = known[:MOST_VALUES]
    truth = future.flatten()[known].double()
    forecasts, widths = (each.flatten(0, -2)[known].double() for each in (forecasts, widths))
    errors = forecasts - truth[:, None]
    products = errors.T @ errors
    tenths = itertools.product(range(11), repeat=forecasts.shape[1])
    blends = torch.tensor([blend for blend in tenths if sum(blend) == 10]).double() / 10
    weights = blends[((blends @ products) * blends).sum(1).argmin()]
    residuals = -errors @ weights
    scaled = torch.where(residuals < 0, -residuals / widths[:, 0], residuals / widths[:, 1])
    return {"weights": weights.tolist(), "stretch": scaled.quantile(COVERAGE).item()}


def forecast_rows(values: Tensor, batch: Columns, stats: Stats) -> Columns:
    """Returns `predict`'s columns, given [windows, horizon, outputs, 3] in the columns' own units.

    The last axis has the forecast, its low end and its high end.
    """
    forecasts: list[object] = [None] * len(values)
    for row in np.flatnonzero(batch["is_wanted"]).tolist():
        times = future_times(batch["times"][row], stats, batch["first_step"])
        forecasts[row] = [
            (batch["series"][row], column, time, *(None if math.isnan(n) else n for n in numbers))
            for column, steps in enumerate(values[row].transpose(0, 1).tolist())
            for time, numbers in zip(times, steps, strict=True)
        ]
    fields = {"series": pa.string(), "target": pa.int32()}
    fields["time"] = pa.string() if stats["dates"] else pa.float64()
    fields |= dict.fromkeys(("prediction", "low", "high"), pa.float64())
    lacking = pa.array(batch["lacking"], pa.string())
    return {"forecast": pa.array(forecasts, pa.list_(pa.struct(fields))), "lacking": lacking}


def one_row_for_each_time(tables: Iterator[pa.Table], targets: list[str]) -> Iterator[pa.Table]:
    """Takes a row for each input row. One that has an error stays, with no forecast."""
    for table in tables:
        if "forecast" not in table.column_names:
            yield table
            continue
        lacks = table["lacking"].is_valid().to_numpy(False)
        errors = np.where(lacks, table["lacking"].to_numpy(False), table["error"].to_numpy(False))
        has_error = lacks | table["error"].is_valid().to_numpy(False)
        lists = table["forecast"].combine_chunks()
        sizes = lists.value_lengths().fill_null(0).to_numpy()
        parents = np.repeat(np.arange(len(table)), np.where(has_error, 1, sizes))
        places = np.arange(len(parents)) - np.searchsorted(parents, parents)
        places = pa.array((sizes.cumsum() - sizes)[parents] + places, mask=has_error[parents])
        steps = pa.Table.from_struct_array(lists.flatten()).take(places)
        columns = {name: table[name].take(parents) for name in table.column_names}
        after = {"error": pa.array(errors[parents], pa.string())}
        after |= {name: columns.pop(name) for name in ("file",) if name in columns}
        before = {k: v for k, v in columns.items() if k not in ("forecast", "lacking", "error")}
        own = dict(zip(steps.column_names, steps.columns, strict=True))
        yield pa.table(before | own | {"target": pa.array(targets).take(own["target"])} | after)
