"""The reports' charts, as SVG.

They are drawn by leather. With matplotlib installed, torchmetrics would import it for every
command, whether or not that command draws anything.
"""

import itertools
import re
from decimal import Decimal
from xml.etree import ElementTree

import leather
from markupsafe import Markup

#: The points of each line of a chart, by the line's name.
Lines = dict[str, list[tuple[float, float]]]

BLUE, ORANGE, GREY = "#1f62b0", "#d9650b", "#8a94a2"
COLOURS = {"validation": ORANGE, "test": ORANGE, "forecast": ORANGE, "history": GREY}
COLOURS |= dict.fromkeys(("ideal", "low", "high"), GREY)
SPARE_COLOURS = (BLUE, "#2c8a4b", "#8a4fb0", "#b0283a")
MAX_POINTS = 1000
#: Larger values, such as the perplexity of a run that has diverged, are left out.
MAX_VALUE = 1e15

leather.theme.background_color = "none"
leather.theme.label_color = leather.theme.legend_color = "#5a6472"
for part in ("title", "legend", "axis_title", "tick"):
    setattr(leather.theme, f"{part}_font_family", "system-ui, sans-serif")
    setattr(leather.theme, f"{part}_font_size", 14 if part == "title" else 12)


def curves(history: list[dict[str, float]], best_step: int) -> list[Markup]:
    """Draws a chart of each score in history.csv, with a line for each split."""
    by_score: dict[str, Lines] = {}
    for row in history:
        for key, value in row.items():
            if key not in ("step", "epoch") and not re.search("baseline|seasonal|per_second", key):
                line, _, name = key.rpartition("/")
                if line == "lr":  # The groups' rates share one chart.
                    line, name = name, line
                by_score.setdefault(name, {}).setdefault(line, []).append((row["step"], value))
    if len(by_score.get("lr", {})) > 1:
        del by_score["lr"][""]
        by_score["lr"] = _distinct(by_score["lr"])
    charts = [line_chart(name, lines, best=best_step) for name, lines in by_score.items()]
    return [chart for chart in charts if chart]


def _distinct(lines: Lines) -> Lines:
    """Keeps the first of any lines that are equal, and of many lines an even sample."""
    names = list({tuple(line): name for name, line in reversed(lines.items())}.values())[::-1]
    return {name: lines[name] for name in names[:: 1 + (len(names) - 1) // 4]}


def line_chart(
    title: str, lines: Lines, axis: str = "step", best: int | None = None, unit_square: bool = False
) -> Markup | None:
    """Draws lines, and marks the validation at the step `best`. Returns None if none is finite."""
    marked = [point for point in _drawable(lines).get("validation", []) if point[0] == best]
    lines = {name: line[:: 1 + len(line) // MAX_POINTS] for name, line in _drawable(lines).items()}
    if not lines:
        return None
    steps, values = zip(*(point for line in lines.values() for point in line), strict=True)
    chart = leather.Chart(title[:40])
    chart.add_x_scale(*(0, 1) if unit_square else (min(0, *steps), max(5, *steps)))
    chart.add_y_scale(*(0, 1) if unit_square else _extent(values))
    chart.add_x_axis(tick_formatter=_tick, name=axis)
    chart.add_y_axis(tick_formatter=_tick)
    spare_colours = itertools.cycle(SPARE_COLOURS)
    for name, line in lines.items():
        colour = COLOURS.get(name) or next(spare_colours)
        if len(line) == 1:
            chart.add_dots(line, name=name, fill_color=colour)
        else:
            chart.add_line(line, name=name, stroke_color=colour)
    if marked:
        chart.add_dots(marked, name="best", fill_color="#1c2430", radius=4)
    return _svg(chart, 360, 260)


def dot_chart(title: str, scores: Lines) -> Markup | None:
    """Draws each run's score against the rank of its setting."""
    scores = _drawable(scores)
    if not scores:
        return None
    ranks, values = zip(*(point for dots in scores.values() for point in dots), strict=True)
    last = int(max(ranks))
    chart = leather.Chart(title[:40])
    chart.add_x_scale(0, last + 1)
    chart.add_y_scale(*_extent(values))
    chart.add_x_axis(ticks=list(range(1, last + 1, 1 + last // 20)), name="rank")
    chart.add_y_axis(tick_formatter=_tick)
    for (name, dots), colour in zip(scores.items(), (BLUE, ORANGE), strict=False):
        shift = -0.08 if colour == BLUE else 0.08
        chart.add_dots([(x + shift, y) for x, y in dots], name=name, fill_color=colour, radius=4)
    return _svg(chart, 640, 320)


def _drawable(lines: Lines) -> Lines:
    """Leaves out the points that are huge or NaN, and then the lines that have no points."""
    lines = {name: [(x, y) for x, y in line if abs(y) < MAX_VALUE] for name, line in lines.items()}
    return {name: line for name, line in lines.items() if line}


def _extent(values: tuple[float, ...]) -> tuple[float, float]:
    """Returns an axis's two ends. They must differ, so a flat line is given a margin."""
    low, high = min(values), max(values)
    margin = max(1e-3 * max(abs(low), abs(high)), 1e-9)
    return (low, high) if high - low > margin else (low - margin, high + margin)


def _tick(value: Decimal, index: int, count: int) -> str:
    return f"{float(value):,.6g}"


def _svg(chart: leather.Chart, width: int, height: int) -> Markup:
    """Renders a chart. ElementTree escapes the names in it, so the result is safe in a page."""
    root = ElementTree.Element("svg", width=str(width), viewBox=f"0 0 {width} {height}")
    root.append(chart.to_svg_group(width, height))
    return Markup(ElementTree.tostring(root, encoding="unicode"))
