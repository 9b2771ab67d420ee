"""An image to classes, several labels or a number."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.vision.crops import Cropping
from ..models.image import Normalise
from .supervised import Supervised


class ImagePreprocessor(Cropping):
    roles = ("image", "label")
    has_target = True
    collate_settings = ("crop_area", "stretch", "flip", "transforms")


class ImageClassification(Supervised):
    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        self.normalise = Normalise(self.stats["input"]["mean"], self.stats["input"]["std"])
        return model(outputs=self.target.width)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(self.normalise(batch["image"]))

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Tensor]:
        return {"pixel_values": torch.randn(rows, 3, *[self.stats["input"]["size"]] * 2)}
