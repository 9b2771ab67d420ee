import datetime

import numpy as np
import pytest

from kindling_project.engine.errors import UserError
from kindling_project.engine.preprocessing.rows import Rows
from kindling_project.engine.series.timeline import Timeline

from .harness import Command, prepare, read_csv, train, write_csv

START = datetime.datetime(2020, 1, 1)
SHORT = ("preprocessor.horizon=3", "preprocessor.lookback=4")


def load(folder, rows, header=("time", "value"), options=()):
    path = write_csv(folder / "d.csv", [header, *rows])
    return prepare(folder, "forecasting", f"data.path='{path}'", *SHORT, *options)


def windows(data, split):
    """[windows, 7] of the first column, in its own units."""
    batch = data.encoder.collate(Rows(data.examples, data.rows(split)))
    values = np.hstack([batch["history"], batch["future"]])
    return (values * batch["scales"][:, 1:] + batch["scales"][:, :1])[..., 0].round()


def test_targets_stay_in_their_split_and_scaling_is_fitted_on_train(tmp_path):
    data = load(tmp_path, [(n, n) for n in np.random.default_rng(0).permutation(100)])
    assert np.ravel(data.stats["scales"][""]) == pytest.approx([39.5, np.arange(80).std()])
    for split, first, last in (("train", 2, 79), ("validation", 80, 89), ("test", 90, 99)):
        targets = sorted(windows(data, split)[:, 4:].tolist())
        assert targets == [[n, n + 1, n + 2] for n in range(first, last - 1)]
    assert min(windows(data, "test")[:, 0]) == 86


@pytest.mark.parametrize("seed", range(3))
def test_a_window_never_mixes_series_or_closes_a_gap(tmp_path, seed):
    generator = np.random.default_rng(seed)
    rows = [
        (time, name, level + time if generator.random() > 0.1 else "")
        for name, level in (("a", 1000), ("b", 2000))
        for time in range(100)
        if generator.random() > 0.1 and not 30 < time < 45
    ]
    data = load(tmp_path, rows, ("time", "series", "value"))
    starts = windows(data, "train") - np.arange(7)
    assert (np.nanmin(starts, 1) == np.nanmax(starts, 1)).all()
    facts = data.report["details"]
    assert facts["missing_values"] == sum(row[2] == "" for row in rows)
    assert facts["missing_steps"] >= 28


@pytest.mark.parametrize(
    "time",
    [
        lambda n: datetime.date(2000 + n // 12, 1 + n % 12, 1),
        lambda n: f"{2000 + n // 12}-{1 + n % 12:02}",
        lambda n: f"{2000 + n // 12}{1 + n % 12:02}",
        lambda n: f"{START + datetime.timedelta(n):%Y%m%d}",
        lambda n: START + datetime.timedelta(28 * n),
    ],
)
def test_calendars_have_even_steps(tmp_path, time):
    data = load(tmp_path, [(time(n), n) for n in range(200)])
    assert data.stats["dates"]
    assert data.report["details"]["missing_steps"] == data.report["details"]["repeated_steps"] == 0


def test_hours_are_pooled_into_days_from_midnight(tmp_path):
    rows = [(START + datetime.timedelta(hours=n), 100 * (n // 24)) for n in range(7, 2400)]
    days = windows(load(tmp_path, rows, options=["preprocessor.step=1D"]), "test")
    assert set(np.diff(days).ravel()) == {100}
    assert not (days % 100).any()


def test_a_column_that_is_constant_in_training_is_not_blown_up(tmp_path):
    data = load(tmp_path, [(n, 9.99 + (n > 900)) for n in range(1000)])
    assert data.stats["scales"][""][1] == [1]


def test_several_series_without_their_column_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"data\.columns\.series"):
        load(tmp_path, [(n // 2, n) for n in range(100)])


def test_the_series_is_held_once_whatever_the_window():
    line = Timeline(np.zeros(5000, int), np.arange(5000.0), np.ones((5000, 2)), 1, margin=500)
    assert line.values.shape == (6001, 2)


def test_the_model_beats_the_baseline_that_is_scored_beside_it(tmp_path):
    write_csv(tmp_path / "d.csv", [("time", "value"), *((n, n) for n in range(100))])
    scores = train(tmp_path, "forecasting", "run", "data.path=d.csv", *SHORT, "optimizer.lr=0.05")
    assert scores["test/baseline_mse"] == pytest.approx(14 / 3 / np.arange(80).var(), rel=1e-4)
    assert scores["test/mse"] < scores["test/baseline_mse"] / 10


def forecast(folder, source):
    Command(folder, "predict", "run_dir=run", f"input={source}", "output=out.csv").succeeds()
    return read_csv(folder / "out.csv")


def test_three_years_of_weekly_sales_beat_last_years_values(tmp_path):
    generator = np.random.default_rng(0)
    season = 30 * np.sin(np.arange(156) * 2 * np.pi / 52) + 40 * (np.arange(156) % 52 == 48)
    rows = [
        (f"{START + datetime.timedelta(weeks=week):%Y-%m-%d}", f"shop {shop}", sales)
        for shop in range(6)
        for week, sales in enumerate(
            100 + season + np.arange(156) / 5 + generator.normal(0, 4, 156)
        )
    ]
    write_csv(tmp_path / "d.csv", [("time", "series", "Units Sold"), *rows])
    options = ("data.path=d.csv", "preprocessor.horizon=8", "auto_epochs.steps=300")
    scores = train(tmp_path, "forecasting", "run", *options)
    assert scores["test/mae_in_units"] < scores["test/seasonal_mae_in_units"]
    rows = forecast(tmp_path, "d.csv")
    assert len(rows) == 6 * 8 and {row["target"] for row in rows} == {"Units Sold"}
    assert rows[0]["time"].startswith(f"{START + datetime.timedelta(weeks=156):%Y-%m-%d}")
    assert all(float(row["low"]) < float(row["prediction"]) < float(row["high"]) for row in rows)


def test_a_known_promotion_raises_the_forecast_and_must_be_given(tmp_path):
    generator = np.random.default_rng(0)
    rows = [
        (
            f"{START + datetime.timedelta(hours=n):%Y-%m-%d}",
            n % 24,
            on,
            50 * on + generator.random(),
        )
        for n, on in enumerate(generator.integers(2, size=720).tolist())
    ]
    header = ("day", "hour", "promotion", "sales")
    write_csv(tmp_path / "d.csv", [header, *rows])
    options = ("data.columns.time=[day,hour]", "preprocessor.known_future=[promotion]")
    options += ("data.path=d.csv", "auto_epochs.steps=400", "optimizer.lr=0.01")
    train(tmp_path, "forecasting", "run", *options, *SHORT)
    assert "needs promotion for the next 3 steps" in forecast(tmp_path, "d.csv")[0]["error"]
    planned = [("2020-01-31", hour, on, "") for hour, on in enumerate([0, 1, 0])]
    write_csv(tmp_path / "new.csv", [header, *rows, *planned])
    found = forecast(tmp_path, "new.csv")
    assert [float(row["prediction"]) for row in found] == pytest.approx([0, 50, 0], abs=8)
    assert min(float(row["low"]) for row in found) >= 0
