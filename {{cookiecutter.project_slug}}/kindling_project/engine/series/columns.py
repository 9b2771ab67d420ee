"""Sorts a forecasting table's columns by what they are to the model."""

import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import UserError, listing, suggestion
from ..preprocessing.rows import Stats
from ..sources import cells
from ..sources.base import FEATURE
from ..sources.names import column_key

#: A column of words gives an input for each of its commonest values, up to this many.
MOST_LEVELS = 24


def sort_columns(
    rows: pa.Table, series: np.ndarray, known_future: list[str], all_kinds: bool
) -> Stats:
    """Returns the `columns` of numbers, with the `outputs` first, and the `levels` of the others.

    A window has a column for each of both. `known` lists the places of those whose future is known,
    and `attributes` of those that never change within a series.
    """
    label = [name for name in rows.column_names if name == "label"]
    offered = label + [name for name in rows.column_names if name.startswith(FEATURE)]
    known = [FEATURE + column_key(name) for name in known_future]
    for name in set(known) - set(offered):
        hint = suggestion(_shown(name), map(_shown, offered))
        raise UserError(f"preprocessor.known_future: there is no column {_shown(name)!r}. {hint}")
    numeric = [name for name in offered if _has_numbers(rows[name])]
    attributes, levels = [], {}
    for name in offered[len(label) :] if all_kinds else []:
        values = pd.Series(level_keys(rows[name]))
        if series.max() > 0 and (values.groupby(series).nunique() <= 1).all():
            attributes.append(name)
        counts = values.value_counts()
        commonest = counts.iloc[:MOST_LEVELS]
        if name not in numeric and commonest.sum() > max(counts.sum() / 2, 2 * len(commonest)):
            levels[name] = sorted(commonest.index)
    outputs = label or [name for name in numeric if name not in known + attributes]
    if not outputs or outputs[0] not in numeric:
        raise UserError(f"Forecasting needs numbers, and {listing(label or offered)} hold none.")
    unused = [_shown(name) for name in offered if name not in numeric and name not in levels]
    if refused := [name for name in known if _shown(name) in unused]:
        raise UserError(f"preprocessor.known_future: {_shown(refused[0])} has too many values.")
    columns = outputs + [name for name in numeric if name not in outputs]
    stats: Stats = {"columns": columns, "outputs": len(outputs)}
    stats["notes"] = [f"Not used, as they hold no numbers: {listing(unused)}."] if unused else []
    if not all_kinds:
        return stats
    sources = columns + [name for name, own in levels.items() for _ in own]
    return stats | {
        "levels": levels,
        "known": [place for place, name in enumerate(sources) if name in known],
        "attributes": [place for place, name in enumerate(sources) if name in attributes],
    }


def level_keys(column: cells.Cells) -> np.ndarray:
    keys = cells.to_names(column).to_numpy(False).astype(object)
    keys[cells.is_missing(column)] = None
    return keys


def input_names(stats: Stats) -> list[str]:
    """Returns a name for each column of a window."""
    levels = stats.get("levels", {}).items()
    return [*map(_shown, stats["columns"]), *(f"{_shown(k)}={v}" for k, own in levels for v in own)]


def column_names(stats: Stats) -> list[str]:
    """Returns the names of the columns that are forecast."""
    return input_names(stats)[: stats["outputs"]]


def _has_numbers(column: cells.Cells) -> bool:
    filled = int((~cells.is_missing(column)).sum())
    return cells.mostly(int(np.isfinite(cells.to_numbers(column)).sum()), filled)


def _shown(name: str) -> str:
    return name.removeprefix(FEATURE)
