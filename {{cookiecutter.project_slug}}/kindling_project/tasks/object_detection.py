"""Boxes around the objects in an image, each with a class and a score.

Predictions and scores are in the pixels of the original, upright image.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torchmetrics.detection import MeanAveragePrecision

from ..engine.detection.annotations import find_annotations
from ..engine.detection.boxes import drawn, write_coco_results
from ..engine.detection.letterbox import Letterboxing
from ..engine.preprocessing.targets import Target
from ..engine.sources.folders import find_class_folders
from ..models.image import Normalise
from .base import Outputs, Task

BOX = pa.struct(
    {
        "label": pa.string(),
        "category_id": pa.int64(),
        "score": pa.float64(),
        "bbox": pa.list_(pa.float64()),
    }
)


class BoxPreprocessor(Letterboxing):
    roles = ("image", "objects")
    answer_roles = ("objects",)
    extra_roles = ("coco",)  # the ids that a COCO file of results must carry
    layouts = (find_annotations, find_class_folders)
    collate_settings = ("zoom", "flip")


class ObjectDetection(Task):
    """Boxes that score under `min_score` are neither written nor scored."""

    monitor = "map"
    writers = {".json": write_coco_results}  # noqa: RUF012

    def __init__(self, min_score: float, **task: Any) -> None:
        super().__init__(**task)
        self.min_score = min_score

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        self.normalise = Normalise(**self.stats["input"])
        return model(outputs=len(self.stats["labels"]))

    def step(self, batch: dict[str, Any]) -> Outputs:
        found = self.model(self.normalise(batch["image"]), batch["boxes"], batch["classes"])
        outputs = {"loss": found["losses"].mean(), "losses": found["losses"]}
        if self.training:
            return outputs
        return outputs | {"found": self._in_original(found, batch), "truth": batch["marks"]}

    def _in_original(self, found: dict[str, Tensor], batch: dict[str, Any]) -> list[np.ndarray]:
        """For each image [boxes, 6]: the corners, the class and the score."""
        corners = found["boxes"].clamp(min=0) / batch["scale"][:, None, None]
        corners = corners.minimum(batch["size"].tile(2)[:, None])
        marks = torch.cat([corners, found["classes"][..., None], found["scores"][..., None]], 2)
        kept = (found["scores"] > self.min_score) & (corners[..., 2:] > corners[..., :2]).all(2)
        return [
            own[mask] for own, mask in zip(marks.cpu().numpy(), kept.cpu().numpy(), strict=True)
        ]

    def score(self, outputs: Outputs) -> dict[str, Any]:
        if not any(len(truth) for truth in outputs["truth"]):
            return dict.fromkeys(("map", "map_50", "map_75"), 0.0)
        scores = _coco_scores(outputs)
        return {name: scores[name] for name in ("map", "map_50", "map_75")}

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        classes = np.concatenate(outputs["truth"])[:, 4].astype(int)
        if not len(classes):
            return {}
        scores = _coco_scores(outputs, class_metrics=True)
        counts = np.bincount(classes)
        columns = ("classes", "map_per_class", "mar_100_per_class")
        rows = zip(*(scores[name].reshape(-1).tolist() for name in columns), strict=True)
        return {
            self.stats["labels"][kind]: {"map": precision, "recall": recall, "count": counts[kind]}
            for kind, precision, recall in rows
            if kind in classes
        }

    def draw(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        found = self.model(self.normalise(batch["image"]))
        likely = zip(found["boxes"], found["classes"].where(found["scores"] > 0.3, -1), strict=True)
        return [{"boxes": drawn("forecast", *own, self.stats["labels"])} for own in likely]

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Tensor]:
        return {"pixel_values": torch.randn(rows, 3, *self.stats["canvas"][::-1])}

    def portable(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.model(inputs["pixel_values"])

    def predict(self, batch: dict[str, Any]) -> Outputs:
        """`bbox` is x, y, width and height. Ids are those of the input's COCO file, if any."""
        found = self._in_original(self.model(self.normalise(batch["image"])), batch)
        rows = []
        names, identity = self.stats["labels"], Target("classes").identity
        for marks, coco in zip(found, batch["coco"], strict=True):
            given = {identity(name): id_ for name, id_ in coco.get("category_ids", {}).items()}
            ids = [
                int(given.get(identity(name), -1 if given else own))
                for name, own in zip(names, self.stats["category_ids"], strict=True)
            ]
            rows.append(
                [
                    (names[int(kind)], ids[int(kind)], score, [x, y, right - x, bottom - y])
                    for x, y, right, bottom, kind, score in marks.tolist()
                ]
            )
        image_ids = [json.dumps(coco["image_id"]) if coco else None for coco in batch["coco"]]
        return {
            "prediction": pa.array(rows, pa.list_(BOX)),
            "image_id": pa.array(image_ids, pa.string()),
        }


def _coco_scores(outputs: Outputs, **options: Any) -> dict[str, Tensor]:
    def split(marks: np.ndarray, last: str, dtype: torch.dtype) -> dict[str, Tensor]:
        table = torch.tensor(marks)
        return {"boxes": table[:, :4], "labels": table[:, 4].long(), last: table[:, 5].to(dtype)}

    # torchmetrics' own thresholds are float32, and give other scores than COCO's tools.
    options["iou_thresholds"] = np.linspace(0.5, 0.95, 10).tolist()
    options["rec_thresholds"] = np.linspace(0, 1, 101).tolist()
    metric = MeanAveragePrecision(backend="faster_coco_eval", sync_on_compute=False, **options)
    metric.update(
        [split(marks, "scores", torch.float32) for marks in outputs["found"]],
        [split(marks, "iscrowd", torch.int64) for marks in outputs["truth"]],
    )
    return metric.compute()
