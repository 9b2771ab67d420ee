"""Converts an image's `objects` (see box_formats.py) to corners on the upright image.

Corners are [boxes, 4]: left, top, right and bottom, in pixels.
"""

import json

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from ..preprocessing.hooks import DrawnBox
from .box_formats import Objects

#: For each EXIF orientation, how to set stored corners upright: swap the axes, mirror x, mirror y.
TURNS = {
    2: (0, 1, 0),
    3: (0, 1, 1),
    4: (0, 0, 1),
    5: (1, 0, 0),
    6: (1, 1, 0),
    7: (1, 1, 1),
    8: (1, 0, 1),
}


#: The last number of a box may be one of these flags. A crowd is not trained on.
CROWD, DIFFICULT = 1, 2


def parse(cell: str) -> Objects:
    """Parses a row's `objects`, and gives each box an `iscrowd` flag. It may raise ValueError."""
    try:
        objects = json.loads(cell)
        objects["category"] = [str(name).strip() for name in objects["category"]]
        count = len(objects["category"])
        objects["bbox"] = np.array(objects["bbox"], float).reshape(count, 4)
        objects["iscrowd"] = np.array(objects.get("iscrowd") or [0] * count, int).reshape(count)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError("objects need a bbox of four numbers for each category") from error
    return objects


def flag_difficult(objects: Objects, notes: str | None) -> None:
    """Flags the boxes that VOC marks as difficult. `notes` is the row's `coco` cell."""
    if notes and '"difficult"' in notes:
        objects["iscrowd"][json.loads(notes)["difficult"]] = DIFFICULT


def without_difficult(found: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Removes an image's difficult boxes, and the detections whose best match is one of them.

    As in VOC's own scoring, they are then neither misses nor false alarms. Both are [boxes, 6].
    """
    is_difficult = truth[:, 5] == DIFFICULT
    if not is_difficult.any():
        return found, truth
    overlaps = box_iou(torch.tensor(found[:, :4]), torch.tensor(truth[:, :4])).numpy()
    overlaps *= found[:, 4, None] == truth[:, 4]
    is_ignored = is_difficult[overlaps.argmax(1)] & (overlaps.max(1) >= 0.5)
    return found[~is_ignored], truth[~is_difficult]


def upright_corners(objects: Objects, width: int, height: int, turn: int, frame: str) -> np.ndarray:
    """Returns the corners of the boxes on the upright image, whose size is `width` by `height`.

    `turn` is the EXIF orientation. `frame` says whether the boxes were drawn on the `upright` image
    or the `stored` one. `auto` means the stored one only if the size in the annotation shows that.
    """
    top_left = objects["bbox"][:, :2]
    corners = np.hstack([top_left, top_left + objects["bbox"][:, 2:]])
    declared = np.array(objects.get("size") or (0, 0), float)
    sideways = turn > 4 and (declared[0] - declared[1]) * (width - height) < 0
    drawn_on_stored = frame == "stored" or (frame == "auto" and sideways)
    swap, mirror_x, mirror_y = TURNS[turn] if drawn_on_stored and turn in TURNS else (0, 0, 0)
    size = np.array([height, width] if swap else [width, height])
    if objects.get("relative"):
        corners *= np.tile(size, 2)
    elif declared.all() and (declared != size).any():  # The image was resized after labelling.
        scale = size / declared
        if abs(scale[0] / scale[1] - 1) > 0.02:
            raise ValueError(
                "the annotation is for another shape: {:g}x{:g}, and the image is {}x{}".format(
                    *declared, *size
                )
            )
        corners *= np.tile(scale, 2)
    if swap:
        corners = corners[:, [1, 0, 3, 2]]
    if mirror_x:
        corners[:, [0, 2]] = width - corners[:, [2, 0]]
    if mirror_y:
        corners[:, [1, 3]] = height - corners[:, [3, 1]]
    return corners.round(2)  # This removes the error from YOLO's rounded fractions.


def faults(corners: np.ndarray, width: int, height: int) -> tuple[np.ndarray, dict[str, int]]:
    """Returns a mask of the boxes to keep, and how many boxes have each fault."""
    inside = corners.clip(0, [width, height] * 2)
    empty = ~(areas(corners) > 0)
    outside = ~empty & (areas(inside) <= 0)
    partly = ~empty & ~outside & (np.abs(corners - inside).max(1, initial=0) > 1)
    masks = {
        "have no area, and are dropped": empty,
        "lie outside their image, and are dropped": outside,
        "reach past their image's edge, and are cut for training": partly,
    }
    counts = {fault: int(mask.sum()) for fault, mask in masks.items() if mask.any()}
    return ~empty & ~outside, counts


def areas(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 2:] - corners[:, :2]).clip(0).prod(1)


def drawn_boxes(kind: str, corners: Tensor, classes: Tensor, names: list[str]) -> list[DrawnBox]:
    """Returns the `boxes` for a picture in a report. `kind` is "truth" or "forecast"."""
    pairs = zip(corners.tolist(), classes.tolist(), strict=True)
    return [{"kind": kind, "corners": box, "label": names[n]} for box, n in pairs if n >= 0]
