"""Turns cached images into a batch: by random crops in training, and centre crops otherwise.

Batches stay uint8 until they are on the device, where the task normalises them.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from ..engine import Columns, Rows, UserError, vision


class Cropping(vision.SquareImages):
    """configs/experiment/image_classification.yaml or image_text.yaml explains the arguments.

    The base class decodes each image once, into the cache. `self.images(rows)` reads them back, and
    `self.input` has the model's input `size` and its centre `crop`. List a new argument in the
    task's `collate_settings`, so that changing it does not decode the images again.
    """

    def __init__(
        self,
        name: Path | None = None,
        size: int | None = None,
        decoded_cache_gb: float = 16,
        crop_area: float = 1.0,
        stretch: float = 1.0,
        flip: float = 0.0,
        transforms: Sequence[Callable[[Tensor], Tensor]] = (),
    ) -> None:
        super().__init__(name, size, decoded_cache_gb)
        if not (0 < crop_area <= 1 and 0 <= flip <= 1 and stretch >= 1):
            raise UserError("preprocessor.crop_area and .flip go from 0 to 1, and .stretch from 1.")
        self.crop_area = crop_area
        self.stretch = stretch
        self.flip = flip
        # Add torchvision transforms here or in the config. They run last, on uint8 [3, size, size].
        self.transforms = [*transforms]

    def collate(self, rows: Rows) -> Columns:
        size = self.input["size"]
        batch = torch.empty((len(rows), size, size, 3), dtype=torch.uint8)
        # Each row gets its own numbers in [0, 1), which are the same on any number of devices. Four
        # are for the crop, and one is for the flip. If you need more, raise this count, since a
        # second call would give the same numbers again.
        draws = rows.random(5).tolist()
        for image, output, draw in zip(self.images(rows), batch.numpy(), draws, strict=True):
            if rows.training and (self.crop_area < 1 or self.stretch > 1):
                image = self.random_crop(image, draw)
            else:
                image = vision.centre_crop(image, self.input["crop"])
            cv2.resize(image, (size, size), dst=output)
            if rows.training and draw[4] < self.flip:
                cv2.flip(output, 1, dst=output)
        if rows.training and self.transforms:
            vision.apply_transforms(self.transforms, batch, rows.seeds)
        return {"image": batch}

    def random_crop(self, image: np.ndarray, draw: list[float]) -> np.ndarray:
        """Chooses the area, the aspect ratio and the place from four numbers in [0, 1)."""
        height, width = image.shape[:2]
        area = height * width * (self.crop_area + (1 - self.crop_area) * draw[0])
        ratio = self.stretch ** (2 * draw[1] - 1)
        new_height = max(1, min(height, round(math.sqrt(area / ratio))))
        new_width = max(1, min(width, round(math.sqrt(area * ratio))))
        top = int((height - new_height + 1) * draw[2])
        left = int((width - new_width + 1) * draw[3])
        return image[top : top + new_height, left : left + new_width]
