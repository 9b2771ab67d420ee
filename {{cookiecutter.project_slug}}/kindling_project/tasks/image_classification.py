"""Maps an image to a class, several labels or a number.

augmentation.py makes the batches, supervised.py has the loss and the metrics, and models/image.py
has the models.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..engine import Columns, Rows, Target, vision
from .augmentation import Cropping
from .supervised import Supervised


class ImagePreprocessor(Cropping):
    roles = ("image", "label")
    has_target = True  # The engine encodes the label, and adds it to each batch as "label".
    # Changing these arguments does not decode the images again.
    collate_settings = ("crop_area", "stretch", "flip", "transforms", "mixup", "cutmix")

    def __init__(self, mixup: float = 0.0, cutmix: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mixup = mixup
        self.cutmix = cutmix

    def collate(self, rows: Rows) -> Columns:
        if not (rows.training and (self.mixup or self.cutmix)):
            return super().collate(rows)
        target = Target(**self.stats["target"])
        images, labels = vision.mix(self.augmented, rows, target, self.mixup, self.cutmix)
        return {"image": images, "soft_label": labels}

    def augmented(self, rows: Rows) -> Tensor:
        return super().collate(rows)["image"]


class ImageClassification(Supervised):
    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        self.normalise = vision.Normalise(self.stats["input"]["mean"], self.stats["input"]["std"])
        return model(outputs=self.target.width)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(self.normalise(batch["image"]))

    def example(self, preprocessor: ImagePreprocessor, rows: int, length: int) -> dict[str, Tensor]:
        """Makes up inputs, on which export.py traces and checks the model."""
        size = self.stats["input"]["size"]
        return {"pixel_values": torch.randn(rows, 3, size, size)}
