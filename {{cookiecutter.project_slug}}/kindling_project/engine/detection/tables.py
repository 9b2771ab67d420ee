"""Brings the `objects` of a table's rows into the form that box_formats.py describes."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from ..settings import ReadingSettings
from ..sources import cells
from ..sources.base import Request
from ..sources.decoding import given_names

#: What a table's four numbers may be. With `relative_`, they are fractions of the image's size.
BOX_FORMATS = ("xywh", "xyxy", "cxcywh", "relative_xywh", "relative_xyxy", "relative_cxcywh")
CLASS_KEYS = ("category", "categories", "label", "labels", "category_id")
BOX_KEYS = ("bbox", "bboxes", "boxes", "box")


def is_from_table(objects: dict[str, Any]) -> bool:
    """An annotation file's objects have one of these keys, and their format is known."""
    return not objects.keys() & {"size", "relative"}


def standard_objects(
    tables: Iterator[pa.Table], request: Request, settings: ReadingSettings, box_format: str
) -> Iterator[pa.Table]:
    """With its last argument bound, this function is a Reshape."""
    given = getattr(settings, "label_names", None)
    names = dict(enumerate(given_names(given))) if given else {}
    for table in tables:
        if name := cells.name_in(table, request.columns.get("objects", "")):
            texts = cells.as_text(table[name]).to_pylist()
            for row, objects in enumerate(cells.values_of(table[name])):
                # A cell that cannot be converted is left for `encode`, which gives the reason.
                with suppress(LookupError, TypeError, ValueError, AttributeError, StopIteration):
                    texts[row] = _converted(objects, texts[row], box_format, names)
            table = cells.with_column(table, name, pa.array(texts, pa.string()))
        yield table


def _converted(objects: Any, text: str, box_format: str, names: dict[int, str]) -> str:
    """Returns a row's objects as JSON. A cell that is in the standard form keeps its text."""
    if isinstance(objects, list):  # It has a record for each box.
        keys = objects[0] if objects else ("bbox", "category")
        objects = {key: [item[key] for item in objects] for key in keys}
    elif not is_from_table(objects):
        return text
    boxes = next(objects[key] for key in BOX_KEYS if key in objects)
    classes = next(objects[key] for key in CLASS_KEYS if key in objects)
    named = [names.get(int(kind), kind) if str(kind).isdecimal() else kind for kind in classes]
    standard = objects | {"bbox": boxes, "category": named}
    if box_format not in ("auto", "xywh"):
        standard |= {"bbox": _as_xywh(boxes, box_format), "relative": "relative" in box_format}
    with suppress(ValueError):
        if json.loads(text) == standard:
            return text
    return json.dumps(standard, default=str)


def _as_xywh(boxes: object, box_format: str) -> list[list[float]]:
    values = np.array(boxes, float).reshape(-1, 4)
    if box_format.endswith("xyxy"):
        values[:, 2:] -= values[:, :2]
    elif box_format.endswith("cxcywh"):
        values[:, :2] -= values[:, 2:] / 2
    return values.tolist()
