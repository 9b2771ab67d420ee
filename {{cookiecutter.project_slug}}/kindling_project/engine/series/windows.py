"""Windows over one or many series. A row stands for the window whose forecast starts at it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..errors import UserError, listing
from ..preprocessing.encoding import hash_cells
from ..preprocessing.hooks import Description
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Columns, Examples, Rows, Stats
from ..sources import cells
from ..sources.arrays import find_arrays
from ..sources.base import FEATURE, Request
from ..sources.cells import Cells
from .calendar import calendar_of, is_weekend, spelt_times, to_business_time
from .timeline import Timeline, usual_step

#: 202401 or 20240131
COMPACT_DATE = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)?$"


class _LaidOut(NamedTuple):
    timeline: Timeline
    #: Each example's row in the timeline, which has only the usable ones.
    places: np.ndarray
    #: The mean and the standard deviation of each series' forecast columns.
    scales: np.ndarray


class Windowing(Preprocessor):
    """Cuts series into windows. configs/experiment/forecasting.yaml explains the arguments."""

    roles = ("time",)
    optional_roles = ("series", "label")
    answer_roles = ()
    layouts = (find_arrays,)
    encode_batch_size = 1 << 18

    def __init__(self, horizon: int, lookback: int | None, step: str | float | None) -> None:
        self.horizon = horizon
        self.lookback = lookback or 4 * horizon
        try:
            self.step = pd.Timedelta(step).total_seconds() if isinstance(step, str) else step
        except ValueError as error:
            raise UserError(f"preprocessor.step={step} should be like 15min, 1h or 7D.") from error
        if not all(0 < value <= 100_000 for value in (self.horizon, self.lookback)):
            raise UserError("preprocessor.horizon and .lookback are steps, from 1 to 100,000.")

    def adjust_request(self, request: Request) -> Request:
        return replace(request, features=not request.for_trained_model, needs_all_rows=True)

    def survey(self, rows: pa.Table) -> Stats:
        def has_numbers(name: str) -> bool:
            filled = int((~cells.is_missing(rows[name])).sum())
            return cells.mostly(int(np.isfinite(cells.to_numbers(rows[name])).sum()), filled)

        label = [name for name in rows.column_names if name == "label"]
        offered = label + [name for name in rows.column_names if name.startswith(FEATURE)]
        compact = _are_compact_dates(rows["time"])
        column = _spelt_out(rows["time"]) if compact else rows["time"]
        columns = list(filter(has_numbers, offered))
        times = cells.to_times(column)
        if not columns or columns[: len(label)] != label:
            raise UserError(
                f"Forecasting needs numbers, and {listing(label or offered)} hold none."
            )
        unknown = np.isnan(times)
        if unknown.mean() > 0.5:
            example = rows["time"].filter(unknown)[0].as_py()
            raise UserError(f"data.columns.time needs dates or numbers, and has {example!r}.")
        is_date = cells.to_dates(column).notna()
        dates = bool(2 * is_date.sum() > (~unknown).sum())
        unknown |= is_date != dates
        non_numeric = [name.removeprefix(FEATURE) for name in offered if name not in columns]
        series = pd.factorize(_names(rows).to_numpy(False))[0][~unknown]
        times = times[~unknown]
        roles = [role for role in ("time", "series") if role in rows.column_names]
        gaps = np.diff(times[np.lexsort((times, series))])
        step = self.step or usual_step(series, times, dates)
        calendar = calendar_of(column, times, step) if dates else {}
        return calendar | {
            "inputs": columns + roles,
            "columns": columns,
            "outputs": len(label or columns),
            "dates": dates,
            "compact": compact,
            "step": step,
            "pooled": bool(self.step and np.median(gaps) < 0.75 * self.step),
            "notes": [f"Not used, as they hold no numbers: {listing(non_numeric)}."]
            if non_numeric
            else [],
        }

    def encode(self, rows: pa.Table) -> Columns:
        names, step = self.stats["columns"], self.stats["step"]
        times, reasons = self._times(rows["time"])
        if self.stats["pooled"]:
            # Steps lie on a fixed grid, so a day begins at midnight wherever the file begins.
            times = np.floor(times / step + 1e-9) * step
        keys = hash_cells(rows, self.stats["inputs"])
        if self.stats.get("business_days"):
            reasons[is_weekend(times)] = "its day is a weekend, which the series does not have"
            times = to_business_time(times)
            keys = ~keys  # A run that counted the weekends as missing had other windows.
        values = np.stack([cells.to_numbers(rows[name]) for name in names], axis=1)
        for name, column in zip(names, values.T, strict=True):
            for row in np.flatnonzero(np.isnan(column) & ~cells.is_missing(rows[name])):
                shown = name.removeprefix(FEATURE)
                reasons[row] = f"{shown} is not a number: {rows[name][row].as_py()!r}"
        return {
            "name": _names(rows),
            "time": times,
            "values": values,
            "key": keys,
            "reason": reasons.tolist(),
        }

    def _times(self, column: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's time, and a reason if it has none. A number among dates has none."""
        dates = self.stats["dates"]
        spelt = _spelt_out(column) if dates else column
        times = cells.to_times(spelt)
        reasons = np.full(len(column), None)
        reasons[np.isnan(times)] = "its time is no date or number"
        other_kind = ~np.isnan(times) & (cells.to_dates(spelt).notna() != dates)
        kind = "dates" if dates else "numbers"
        if other_kind.mean() > 0.5:
            raise UserError(
                f"The series' times are {kind}, and these rows have times such as "
                f"{column[int(other_kind.argmax())].as_py()!r}. Save them as {kind}."
            )
        reasons[other_kind] = f"its time is of another kind than the series' {kind}"
        return times, reasons

    def _check_step(self, series: np.ndarray, times: np.ndarray, predicting: bool) -> None:
        """Refuses rows that come much more or less often than the model's steps."""
        order = np.lexsort((times, series))
        step = self.stats["step"]
        gaps = np.diff(times[order])[np.diff(series[order]) == 0]
        gaps = gaps[gaps > 0]
        if not len(gaps):
            return
        usual = np.quantile(gaps, 0.5, method="lower")
        finer = usual < 0.75 * step and not self.step  # With preprocessor.step, rows are averaged.
        coarser = len(gaps) > 2 and gaps.min() > 1.5 * step and (predicting or not self.step)
        if finer or coarser:
            shown = [pd.Timedelta(seconds=n) if self.stats["dates"] else n for n in (usual, step)]
            raise UserError(
                f"These rows are {shown[0]} apart, and the model forecasts in steps of {shown[1]}. "
                "Resample them to that step, or train a model on rows like these."
            )

    def fit(self, train: Rows) -> Stats:
        """Computes each series' means and deviations, and overall ones for an unseen series."""
        values = pd.DataFrame(train.array("values"))
        overall = [values.mean().fillna(0), _deviation(values).fillna(1)]
        groups = values.groupby(train.array("name"))
        means = groups.mean().fillna(overall[0])
        deviations = _deviation(groups).fillna(overall[1])
        pairs = np.stack([means, deviations], axis=1).tolist()
        scales = dict(zip(map(str, means.index), pairs, strict=True))
        lengths = {"lookback": self.lookback, "horizon": self.horizon}
        return lengths | {"scales": scales, "other_scale": np.array(overall).tolist()}

    def _laid_out(self, examples: Examples, predicting: bool = False) -> _LaidOut:
        return examples.remember("timeline", lambda: self._lay_out(examples, predicting))

    def _lay_out(self, examples: Examples, predicting: bool) -> _LaidOut:
        usable = examples.usable
        rows = Rows(examples, np.flatnonzero(usable))
        series, names = pd.factorize(rows.array("name"), sort=True)
        self._check_step(series, rows.array("time"), predicting)
        known = self.stats["scales"]
        scales = np.array([known.get(name, self.stats["other_scale"]) for name in names])
        values = (rows.array("values") - scales[series, 0]) / scales[series, 1]
        margin = self.lookback + self.horizon
        timeline = Timeline(series, rows.array("time"), values, self.stats["step"], margin)
        return _LaidOut(timeline, usable.cumsum() - 1, scales[..., : self.stats["outputs"]])

    def loss_terms(self, examples: Examples, splits: np.ndarray) -> np.ndarray:
        timeline = self._laid_out(examples).timeline
        usable = examples.usable
        loss_terms = np.zeros(len(examples), int)
        loss_terms[usable] = timeline.targets(
            splits[usable], self.lookback, self.horizon, self.stats["outputs"]
        )
        return loss_terms

    def collate(self, rows: Rows) -> Columns:
        """Cuts one window for each row.

        The row is the window's first target, or its last known step when predicting.
        """
        timeline, places, scales = self._laid_out(rows.examples, rows.predicting)
        timeline_rows = places[rows.index]
        first = timeline.slot[timeline_rows] + rows.predicting
        windows = torch.from_numpy(
            timeline.windows(first - self.lookback, self.lookback + self.horizon)
        )
        batch: Columns = {"history": windows[:, : self.lookback]}
        if not rows.predicting:
            batch["future"] = windows[:, self.lookback :, : self.stats["outputs"]]
        if rows.training:
            return batch
        # Windows that share targets are not independent observations.
        clusters = (first // (2 * self.horizon)).tolist()
        return batch | {
            "scales": scales[timeline.series[timeline_rows]],
            "times": rows.array("time"),
            "cluster": clusters,
        }

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        names = [name.removeprefix(FEATURE) for name in self.stats["columns"]]
        times = np.asarray(spelt_times(rows.array("time"), self.stats)).tolist()
        shown: list[dict[str, object]] = []
        for series, time, values in zip(
            rows.values("name"), times, rows.values("values"), strict=True
        ):
            known = {
                name: None if np.isnan(v) else v for name, v in zip(names, values, strict=True)
            }
            shown.append(({"series": series} if series else {}) | {"time": time, "values": known})
        return shown

    def describe(self, train: Rows) -> Description:
        """Describes the series over all splits, and not only over training."""
        timeline = self._laid_out(train.examples).timeline
        names = self.stats["columns"]
        missing = np.isnan(timeline.values[timeline.slot]).sum(0).tolist()
        backwards = np.diff(timeline.slot[np.argsort(timeline.series, kind="stable")]) < 0
        step = self.stats["step"]
        facts = {
            "series": int(timeline.series.max()) + 1,
            "step": str(pd.Timedelta(seconds=step)) if self.stats["dates"] else step,
            "columns": [name.removeprefix(FEATURE) for name in names],
            "missing_steps": timeline.gaps,
            "missing_values": sum(missing),
            "repeated_steps": timeline.repeats,
            "rows_out_of_order": int(backwards.sum()),
        }
        handling = {
            "missing_steps": "steps have no row, and count as unknown",
            "missing_values": "values are missing, and count as unknown",
            "repeated_steps": "rows share their step with another, and are averaged with it",
        }
        return facts, [f"{facts[key]:,} {text}." for key, text in handling.items() if facts[key]]


def _deviation(values: pd.DataFrame | pd.api.typing.DataFrameGroupBy) -> pd.DataFrame:
    """Returns standard deviations. A constant column gets NaN, not rounding's tiny remainder."""
    return values.std(ddof=0).where(values.max() > values.min())


def _are_compact_dates(times: Cells) -> bool:
    if cells.holds_dates(times):
        return False
    return pc.all(pc.match_substring_regex(cells.as_text(times), COMPACT_DATE)).as_py()


def _spelt_out(times: Cells) -> Cells:
    """Rewrites compact dates as ISO dates."""
    if cells.holds_dates(times):
        return times
    dates = pc.replace_substring_regex(cells.as_text(times), COMPACT_DATE, r"\1-\2-\3")
    return pc.replace_substring_regex(dates, "-$", "-01")


def _names(rows: pa.Table) -> Cells:
    if "series" not in rows.column_names:
        return pa.repeat("", len(rows))
    return cells.to_names(rows["series"].fill_null(""))


def column_names(stats: Stats) -> list[str]:
    """Returns the names of the columns that are forecast."""
    return [name.removeprefix(FEATURE) for name in stats["columns"][: stats["outputs"]]]
