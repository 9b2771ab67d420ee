"""Finds boxes around the objects in an image, each with a class and a score.

Predictions and scores are in the pixels of the original, upright image. models/detection.py has
the detectors and their losses.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics.detection import MeanAveragePrecision

from ..engine import Columns, Outputs, Rows, UserError, detection, vision
from .base import Task

SCORES = ("map", "map_50", "map_75")


class BoxPreprocessor(detection.Letterboxing):
    """configs/experiment/object_detection.yaml explains the arguments."""

    collate_settings = ("zoom", "flip")

    def __init__(
        self,
        name: Path,
        size: int,
        decoded_cache_gb: float = 16,
        frame: str = "auto",
        merge_labels: bool = True,
        zoom: float = 0.0,
        flip: float = 0.0,
        box_format: str = "auto",
    ) -> None:
        super().__init__(name, size, decoded_cache_gb, frame, merge_labels, box_format)
        if zoom < 0 or not 0 <= flip <= 1:
            raise UserError("preprocessor.zoom must be 0 or more, and .flip from 0 to 1.")
        self.zoom = zoom
        self.flip = flip

    def collate(self, rows: Rows) -> Columns:
        """Training zooms, moves and mirrors each image. Its boxes follow."""
        scales = self.fitting_scales(rows)
        shifts = np.zeros_like(scales)
        if rows.training:
            draws, sizes = rows.random(4), rows.array("size")
            if self.zoom:
                scales *= (1 + self.zoom) ** (2 * draws[:, :1] - 1)
                shifts = (self.stats["canvas"] - scales * sizes) * draws[:, 1:3]
            mirrored = draws[:, 3] < self.flip
            shifts[mirrored, 0] += (scales * sizes)[mirrored, 0]
            scales[mirrored, 0] *= -1
        return self.place_on_canvas(rows, scales, shifts)


class ObjectDetection(Task):
    """Boxes that score under `min_score` are neither written nor scored."""

    monitor = "map"
    scores_in_float32 = True  # Half precision would move a box by whole pixels.
    writers = {".json": detection.write_coco_results}  # noqa: RUF012

    def __init__(self, min_score: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.min_score = min_score

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        self.normalise = vision.Normalise(**self.stats["input"])
        return model(outputs=len(self.stats["labels"]))

    def step(self, batch: Columns) -> Outputs:
        found = self.model(self.normalise(batch["image"]), batch["boxes"], batch["classes"])
        outputs = {"loss": found["losses"].mean(), "losses": found["losses"]}
        if not self.training:
            boxes = detection.in_original_pixels(found, batch, self.min_score)
            scored = list(map(detection.without_difficult, boxes, batch["true_boxes"]))
            outputs["found"], outputs["truth"] = map(list, zip(*scored, strict=True))
        return outputs

    def score(self, outputs: Outputs) -> dict[str, float]:
        if not any(len(truth) for truth in outputs["truth"]):
            return dict.fromkeys(SCORES, 0.0)
        scores = coco_scores(outputs)
        return {name: float(scores[name]) for name in SCORES}

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        classes = np.concatenate(outputs["truth"])[:, 4].astype(int)
        if not len(classes):
            return {}
        scores = coco_scores(outputs, by_class=True)
        counts = np.bincount(classes)
        columns = ("classes", "map_per_class", "mar_100_per_class")
        rows = zip(*(scores[name].reshape(-1).tolist() for name in columns), strict=True)
        return {
            self.stats["labels"][kind]: {"map": precision, "recall": recall, "count": counts[kind]}
            for kind, precision, recall in rows
            if kind in classes
        }

    def predict(self, batch: Columns) -> Outputs:
        found = self.model(self.normalise(batch["image"]))
        boxes = detection.in_original_pixels(found, batch, self.min_score)
        return detection.prediction_columns(boxes, batch, self.stats)

    def draw(self, batch: Columns) -> list[Outputs]:
        """The report draws the boxes that score over 0.3."""
        found = self.model(self.normalise(batch["image"]))
        classes = found["classes"].where(found["scores"] > 0.3, -1)
        return [
            {"boxes": detection.drawn_boxes("forecast", corners, kinds, self.stats["labels"])}
            for corners, kinds in zip(found["boxes"], classes, strict=True)
        ]

    def example(self, preprocessor: BoxPreprocessor, rows: int, length: int) -> dict[str, Tensor]:
        width, height = self.stats["canvas"]
        return {"pixel_values": torch.randn(rows, 3, height, width)}

    def portable(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.model(inputs["pixel_values"])


def coco_scores(outputs: Outputs, by_class: bool = False) -> dict[str, Tensor]:
    def as_columns(boxes: np.ndarray, last: str, dtype: torch.dtype) -> dict[str, Tensor]:
        table = torch.tensor(boxes)
        return {"boxes": table[:, :4], "labels": table[:, 4].long(), last: table[:, 5].to(dtype)}

    metric = MeanAveragePrecision(
        backend="faster_coco_eval",
        class_metrics=by_class,
        sync_on_compute=False,
        # The default thresholds are float32, and give other scores than COCO's own tools.
        iou_thresholds=np.linspace(0.5, 0.95, 10).tolist(),
        rec_thresholds=np.linspace(0, 1, 101).tolist(),
    )
    metric.update(
        [as_columns(boxes, "scores", torch.float32) for boxes in outputs["found"]],
        [as_columns(boxes, "iscrowd", torch.int64) for boxes in outputs["truth"]],
    )
    return metric.compute()
