"""Charts have readable axes, and any values can be drawn."""

import math
import re

import numpy as np
import pytest

from kindling_project.engine.reports.charts import dot_chart, line_chart


def labels(chart):
    return re.findall(r">([^<]+)</text>", chart)


def test_axes_have_round_ticks_and_names_stay_text():
    chart = line_chart("<script>", {"train": [(0, 0.93), (50, 0.4), (100, 0.07)], "b": [(9, 0.5)]})
    assert {"0", "50", "100", "0.5", "1"} <= set(labels(chart))
    assert "<script>" not in chart


@pytest.mark.parametrize("seed", range(40))
def test_values_of_any_size_are_drawn(seed):
    random = np.random.default_rng(seed)
    centre, spread = random.choice([0, 1, -1], 2) * 10.0 ** random.integers(-30, 14, 2)
    values = [*(centre + spread * random.normal(size=1 + seed % 4)), math.nan, math.inf, 1e300]
    points = list(enumerate(values, 1))
    for chart in (line_chart("loss", {"train": points}), dot_chart("loss", {"test": points})):
        assert len(set(labels(chart))) > 4
        assert "nan" not in chart


def test_a_line_with_no_finite_point_is_not_drawn():
    assert line_chart("loss", {"train": [(1, math.nan)]}) is None
