"""Boxes and their annotation formats. Only a project with object detection has this folder."""

from .boxes import drawn_boxes, without_difficult
from .letterbox import Letterboxing
from .results import in_original_pixels, prediction_columns, write_coco_results

__all__ = [
    "Letterboxing",
    "drawn_boxes",
    "in_original_pixels",
    "prediction_columns",
    "without_difficult",
    "write_coco_results",
]
