"""Windows over one or many series. A row stands for the window whose forecast starts at it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..errors import UserError
from ..preprocessing.encoding import hash_cells
from ..preprocessing.hooks import Description
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Columns, Examples, Rows, Stats
from ..sources import cells
from ..sources.arrays import find_arrays
from ..sources.base import FEATURE, Request
from ..sources.cells import Cells
from .calendar import calendar_of, cycles, is_weekend, seasons
from .columns import column_names, input_names, level_keys, sort_columns
from .forecasts import one_row_for_each_time
from .inputs import calendar_features, spelt_times, to_business_time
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

    def __init__(
        self,
        horizon: int,
        lookback: int | None,
        step: str | float | None,
        known_future: Sequence[str] = (),
        all_inputs: bool = False,
    ) -> None:
        if known_future and not all_inputs:
            raise UserError("preprocessor.known_future needs preprocessor.all_inputs=true.")
        self.horizon = horizon
        self.lookback = lookback
        self.known_future = [known_future] if isinstance(known_future, str) else list(known_future)
        self.all_inputs = all_inputs
        try:
            self.step = pd.Timedelta(step).total_seconds() if isinstance(step, str) else step
        except ValueError as error:
            raise UserError(f"preprocessor.step={step} should be like 15min, 1h or 7D.") from error
        if not all(0 < value <= 100_000 for value in (horizon, lookback or horizon)):
            raise UserError("preprocessor.horizon and .lookback are steps, from 1 to 100,000.")

    def adjust_request(self, request: Request) -> Request:
        return replace(request, features=not request.for_trained_model, needs_all_rows=True)

    def survey(self, rows: pa.Table) -> Stats:
        compact = _are_compact_dates(rows["time"])
        column = _spelt_out(rows["time"]) if compact else rows["time"]
        times = cells.to_times(column)
        unknown = np.isnan(times)
        if unknown.mean() > 0.5:
            example = rows["time"].filter(unknown)[0].as_py()
            raise UserError(f"data.columns.time needs dates or numbers, and has {example!r}.")
        is_date = cells.to_dates(column).notna()
        dates = bool(2 * is_date.sum() > (~unknown).sum())
        unknown |= is_date != dates
        all_series = pd.factorize(_names(rows).to_numpy(False))[0]
        found = sort_columns(rows, all_series, self.known_future, self.all_inputs)
        series = all_series[~unknown]
        times = times[~unknown]
        roles = [role for role in ("time", "series") if role in rows.column_names]
        gaps = np.diff(times[np.lexsort((times, series))])
        step = self.step or usual_step(series, times, dates)
        calendar = calendar_of(column, times, step) if dates else {}
        return (
            calendar
            | found
            | {
                "inputs": [*found["columns"], *found.get("levels", {}), *roles],
                "dates": dates,
                "compact": compact,
                "step": step,
                "pooled": bool(self.step and np.median(gaps) < 0.75 * self.step),
            }
        )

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
        for name, levels in self.stats.get("levels", {}).items():
            given = level_keys(rows[name])[:, None]
            values = np.hstack(
                [values, np.where(pd.isna(given), np.nan, given == np.array(levels))]
            )
        return {
            "name": _names(rows),
            "own_name": rows["series"]
            if "series" in rows.column_names
            else pa.nulls(len(rows), pa.string()),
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
        # An input that sets series apart must keep the same scale in all of them.
        for column in {*self.stats.get("known", ()), *self.stats.get("attributes", ())}:
            means[column], deviations[column] = overall[0][column], overall[1][column]
        for column in range(len(self.stats["columns"]), values.shape[1]):
            means[column] = overall[0][column] = 0.0
            deviations[column] = overall[1][column] = 1.0
        pairs = np.stack([means, deviations], axis=1).tolist()
        scales = dict(zip(map(str, means.index), pairs, strict=True))
        stats: Stats = {"lookback": self.lookback or 4 * self.horizon, "horizon": self.horizon}
        stats |= {"scales": scales, "other_scale": np.array(overall).tolist()}
        if not self.all_inputs:
            return stats
        times, outputs = train.array("time"), values.to_numpy()[:, : self.stats["outputs"]]
        season = self._season(groups.ngroup().to_numpy(), times, outputs)
        return stats | {
            "lookback": self.lookback or max(4 * self.horizon, season + min(season, 168)),
            "season": season,
            "cycles": [list(each) for each in cycles(self.stats, np.ptp(times))],
            "never_negative": (~(outputs < 0).any(0)).tolist(),
        }

    def _season(self, series: np.ndarray, times: np.ndarray, values: np.ndarray) -> int:
        """Returns the season whose past values would forecast best, or 1 if none shows."""
        candidates = [count for count in seasons(self.stats) if count <= (self.lookback or count)]
        line = Timeline(series, times, values, self.stats["step"], max(candidates, default=1))
        known = line.values / (np.nanstd(values, 0) + 1e-12)

        def error(lag: int) -> float:
            differences = np.abs(known[lag:] - known[:-lag])
            is_enough = np.isfinite(differences).sum() >= max(lag, 0.3 * np.isfinite(known).sum())
            return float(np.nanmean(differences)) if is_enough else np.inf

        # A series that only drifts is closer to itself half a season ago than a whole one.
        errors = {lag: error(lag) for lag in candidates if error(lag) < error(lag // 2)}
        return min(errors, key=errors.__getitem__, default=1)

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
        margin = self.stats["lookback"] + self.horizon
        timeline = Timeline(series, rows.array("time"), values, self.stats["step"], margin)
        return _LaidOut(timeline, usable.cumsum() - 1, scales[..., : self.stats["outputs"]])

    def loss_terms(self, examples: Examples, splits: np.ndarray) -> np.ndarray:
        timeline = self._laid_out(examples).timeline
        usable = examples.usable
        loss_terms = np.zeros(len(examples), int)
        loss_terms[usable] = timeline.targets(
            splits[usable], self.stats["lookback"], self.horizon, self.stats["outputs"]
        )
        return loss_terms

    def collate(self, rows: Rows) -> Columns:
        """Cuts one window for each row.

        The row is the window's first target, or its last known step when predicting.
        """
        timeline, places, scales = self._laid_out(rows.examples, rows.predicting)
        timeline_rows = places[rows.index]
        stats, times = self.stats, rows.array("time")
        lookback, step = stats["lookback"], stats["step"]
        first = timeline.slot[timeline_rows] + rows.predicting
        windows = torch.from_numpy(timeline.windows(first - lookback, lookback + self.horizon))
        batch: Columns = {"history": windows[:, :lookback]}
        if self.all_inputs:
            calendar = torch.from_numpy(calendar_features(times + step * rows.predicting, stats))
            batch["ahead"] = torch.cat([windows[:, lookback:, stats["known"]], calendar], 2)
        if not rows.predicting:
            batch["future"] = windows[:, lookback:, : stats["outputs"]]
        if rows.training:
            return batch
        is_wanted = np.ones(len(rows), bool)
        lacking: list[str | None] = [None] * len(rows)
        if rows.predicting:
            latest = rows.examples.remember("latest", lambda: self._latest_rows(timeline))
            is_wanted = np.isin(timeline_rows, latest)
            for row in np.flatnonzero(is_wanted):
                lacking[row] = self._lacking(windows[row, lookback - 1 :].numpy())
        # Windows that share targets are not independent observations.
        clusters = (first // (2 * self.horizon)).tolist()
        return batch | {
            "scales": scales[timeline.series[timeline_rows]],
            "cluster": clusters,
            "series": rows.values("own_name"),
            "times": times,
            "first_step": int(rows.predicting),
            "is_wanted": is_wanted,
            "lacking": lacking,
        }

    def _latest_rows(self, timeline: Timeline) -> np.ndarray:
        """Returns each series' last row with a target. Later rows give only the known future."""
        has_target = ~np.isnan(timeline.values[timeline.slot, : self.stats["outputs"]]).all(1)
        order = np.lexsort((timeline.slot, has_target, timeline.series))
        return order[np.diff(timeline.series[order], append=-1) != 0]

    def _lacking(self, from_last_step: np.ndarray) -> str | None:
        """Says what a forecast needs and the input does not have."""
        if np.isnan(from_last_step[0, : self.stats["outputs"]]).all():
            return "its series has no known value to forecast from"
        for column in self.stats.get("known", ()):
            if np.isnan(from_last_step[1:, column]).any():
                name = input_names(self.stats)[column].partition("=")[0]
                return (
                    f"the forecast needs {name} for the next {self.horizon} steps: add those rows"
                )
        return None

    def finish_predictions(
        self, tables: Iterator[pa.Table], names: dict[str, str]
    ) -> Iterator[pa.Table]:
        targets = self.stats["columns"][: self.stats["outputs"]]
        return one_row_for_each_time(tables, [names.get(name, name) for name in targets])

    def plots(self, train: Rows) -> list[tuple[str, dict[str, list[tuple[float, float]]]]]:
        """Draws the first series' forecast columns, over all splits."""
        timeline, places, scales = self._laid_out(train.examples)
        last_trained = np.zeros(len(scales), int)
        np.maximum.at(
            last_trained, timeline.series[places[train.index]], timeline.slot[places[train.index]]
        )
        own_names = train.examples.column("own_name").filter(train.examples.usable)
        charts = []
        pairs = itertools.product(range(len(scales)), enumerate(column_names(self.stats)))
        for number, (column, name) in itertools.islice(pairs, 9):
            rows = np.flatnonzero(timeline.series == number)
            slots = np.sort(timeline.slot[rows])
            values = (
                timeline.values[slots, column] * scales[number, 1, column]
                + scales[number, 0, column]
            )
            points = list(zip((slots - slots[0]).tolist(), values.tolist(), strict=True))
            cut = int(np.searchsorted(slots, last_trained[number] + self.horizon))
            title = " ".join(filter(None, [own_names[rows[0]].as_py(), name]))
            charts.append((title, {"train": points[:cut], "held out": points[cut:]}))
        return charts

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        names, times = input_names(self.stats), spelt_times(rows.array("time"), self.stats)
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
        missing = np.isnan(timeline.values[timeline.slot]).sum(0).tolist()
        backwards = np.diff(timeline.slot[np.argsort(timeline.series, kind="stable")]) < 0
        step = self.stats["step"]
        facts = {
            "series": int(timeline.series.max()) + 1,
            "step": str(pd.Timedelta(seconds=step)) if self.stats["dates"] else step,
            "columns": input_names(self.stats),
            "season": self.stats.get("season", 1),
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
