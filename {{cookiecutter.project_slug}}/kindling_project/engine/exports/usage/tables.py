"""A table's columns, by the names that the settings know them by."""

import re
import unicodedata
from typing import Any

import numpy as np

from .model import settings


def _key(name: str) -> str:
    name = unicodedata.normalize("NFKC", name.removeprefix("feature:")).casefold()
    return re.sub(r"[\s_-]+", "_", name.strip())


def column(rows: list[dict[str, Any]], name: str) -> list[Any]:
    given = {_key(own): own for own in rows[0]}[_key(name)]
    return [row[given] for row in rows]


def folded(cell: Any) -> str:
    """A category or a series' name, as the settings spell it."""
    text = " ".join(unicodedata.normalize("NFKC", str(cell)).split()).rstrip(".") or str(cell)
    return re.sub(r"^(-?\d+)\.0$", r"\1", text).casefold()


def is_missing(cell: Any) -> bool:
    return str(cell).strip().lower() in settings()["missing"]


def numbers(rows: list[dict[str, Any]], name: str) -> np.ndarray:
    return np.array([np.nan if is_missing(cell) else float(cell) for cell in column(rows, name)])
