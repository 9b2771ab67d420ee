"""Maps an image to a class, several labels or a number.

augmentation.py makes the batches, supervised.py has the loss and the metrics, and models/image.py
has the models.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..engine import vision
from .augmentation import Cropping
from .supervised import Supervised


class ImagePreprocessor(Cropping):
    roles = ("image", "label")
    has_target = True
    # Changing these arguments does not decode the images again.
    collate_settings = ("crop_area", "stretch", "flip", "transforms")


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
