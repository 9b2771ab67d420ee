"""Gives each pixel of an image a class.

Training takes one tile of each image. Scores and predictions cover the whole image, at its original
size. models/segmentation.py has the model.
"""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..engine import Columns, Outputs, Rows, UserError, masks, vision
from .base import Task


class MaskPreprocessor(masks.MaskedImages):
    """configs/experiment/segmentation.yaml explains the arguments."""

    collate_settings = ("zoom", "flip", "rotation")

    def __init__(self, zoom: float, flip: float, rotation: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if zoom < 0 or not 0 <= flip <= 1:
            raise UserError("preprocessor.zoom must be 0 or more, and .flip from 0 to 1.")
        self.zoom, self.flip, self.rotation = zoom, flip, rotation

    def collate(self, rows: Rows) -> Columns:
        """In training the images are tiles. Otherwise they are whole, and so are lists."""
        if rows.training:
            tiles = map(self.augment, self.images_with_masks(rows), rows.random(5))
            images, classes = (torch.from_numpy(np.stack(own)) for own in zip(*tiles, strict=True))
            return {"images": images, "masks": classes}
        batch = {"images": list(self.images(rows)), "sizes": rows.array("size").tolist()}
        if not rows.predicting:
            batch["masks"] = [mask for _, mask in self.images_with_masks(rows)]
            batch["full_masks"] = list(self.masks(rows, full_size=True))
        return batch

    def augment(
        self, pair: tuple[np.ndarray, np.ndarray], draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cuts a zoomed, turned and mirrored tile. The image and its mask move together."""
        image, mask = pair
        tile, scale = self.stats["tile"], (1 + self.zoom) ** (2 * draws[0] - 1)
        size = np.array(mask.shape[::-1])
        # The tile may reach a little past the edges, so that they are not seen too rarely.
        slack = np.abs(size - tile / scale) + tile / 8
        centre = (size - 1) / 2 + (draws[1:3] - 0.5) * slack
        matrix = cv2.getRotationMatrix2D((0, 0), self.rotation * (2 * draws[3] - 1), scale)
        matrix[0] *= -1 if draws[4] < self.flip else 1
        matrix[:, 2] = (tile - 1) / 2 - matrix[:, :2] @ centre
        shape = (tile, tile)
        return (
            cv2.warpAffine(image, matrix, shape, borderMode=cv2.BORDER_REFLECT_101),
            cv2.warpAffine(mask, matrix, shape, flags=cv2.INTER_NEAREST, borderValue=masks.IGNORED),
        )


class Segmentation(Task):
    monitor = "miou"
    shown_rows = 8
    score_titles = (("miou", "mean IoU"), ("dice", "mean Dice"), ("accuracy", "pixel accuracy"))
    file_columns = {"prediction": ".png"}  # noqa: RUF012

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        self.normalise = vision.Normalise(**self.stats["input"])
        return model(outputs=len(self.stats["labels"]), tile=self.stats["tile"])

    def forward(self, tiles: Tensor) -> Tensor:
        return self.model(self.normalise(tiles)).float()

    def whole_logits(self, image: np.ndarray) -> np.ndarray:
        def logits_of(tiles: np.ndarray) -> np.ndarray:
            return self(torch.from_numpy(tiles).to(self.device)).detach().cpu().numpy()

        return masks.tiled_logits(image, self.stats["tile"], logits_of)

    def step(self, batch: Columns) -> Outputs:
        if self.training:
            return {"loss": image_losses(self(batch["images"]), batch["masks"]).mean()}
        losses, counts = [], []
        columns = (batch[name] for name in ("images", "masks", "full_masks", "sizes"))
        for image, mask, full_mask, size in zip(*columns, strict=True):
            logits = self.whole_logits(image)
            losses.append(image_losses(torch.from_numpy(logits)[None], torch.tensor(mask)[None]))
            counts.append(count_pixels(masks.largest_logits(logits, *size), full_mask, len(logits)))
        each = torch.cat(losses)
        return {"loss": each.mean(), "losses": each, "counts": torch.from_numpy(np.stack(counts))}

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        """Leaves out a class that is never true or predicted."""
        totals = zip(self.stats["labels"], outputs["counts"].sum(0).tolist(), strict=True)
        return {
            name: {
                "iou": hits / (predicted + true - hits),
                "dice": 2 * hits / (predicted + true),
                "pixels": true,
            }
            for name, (hits, predicted, true) in totals
            if predicted + true
        }

    def score(self, outputs: Outputs) -> dict[str, float]:
        classes = list(self.breakdown(outputs).values())
        hits, _, true = outputs["counts"].sum((0, 1)).tolist()
        return {
            "miou": sum(own["iou"] for own in classes) / max(1, len(classes)),
            "dice": sum(own["dice"] for own in classes) / max(1, len(classes)),
            "accuracy": hits / max(1, true),
        }

    def classes(self, batch: Columns) -> list[np.ndarray]:
        pairs = zip(batch["images"], batch["sizes"], strict=True)
        return [masks.largest_logits(self.whole_logits(image), *size) for image, size in pairs]

    def predict(self, batch: Columns) -> Outputs:
        """`pixels` counts the pixels of each class."""
        names, found = self.stats["labels"], self.classes(batch)
        spelling = self.stats["mask_values"], self.stats["are_colours"]
        counts = [np.bincount(own.ravel(), minlength=len(names)).tolist() for own in found]
        return {
            "prediction": [masks.mask_file(own, *spelling) for own in found],
            "pixels": [dict(zip(names, own, strict=True)) for own in counts],
        }

    def draw(self, batch: Columns) -> list[Outputs]:
        """The report shows the true mask on the left, and the prediction on the right."""
        rows = zip(batch["images"], batch["masks"], self.classes(batch), strict=True)
        return [{"picture": masks.overlay_picture(image, both)} for image, *both in rows]

    def example(self, preprocessor: MaskPreprocessor, rows: int, length: int) -> dict[str, Tensor]:
        return {"pixel_values": torch.randn(rows, 3, self.stats["tile"], self.stats["tile"])}


def image_losses(logits: Tensor, classes: Tensor) -> Tensor:
    """Returns each image's mean cross-entropy plus its soft Dice loss.

    Each image's loss is computed alone, so it does not depend on how the batch is sharded.
    """
    truth = classes[:, None] == torch.arange(logits.shape[1], device=logits.device)[:, None, None]
    counted = (classes != masks.IGNORED)[:, None]
    log_probabilities = functional.log_softmax(logits, 1)
    entropy = -(log_probabilities * truth).sum((1, 2, 3)) / counted.sum((1, 2, 3)).clamp(min=1)
    probabilities = log_probabilities.exp() * counted
    overlap, true = (probabilities * truth).sum((2, 3)), truth.sum((2, 3))
    dice_losses = 1 - 2 * overlap / (probabilities.sum((2, 3)) + true).clamp(min=1)
    is_present = true > 0
    return entropy + (dice_losses * is_present).sum(1) / is_present.sum(1).clamp(min=1)


def count_pixels(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """Returns each class's correct, predicted and true pixels, as [classes, 3]."""
    counted = truth != masks.IGNORED
    groups = truth[truth == predicted], predicted[counted], truth[counted]
    return np.stack([np.bincount(group, minlength=classes) for group in groups], 1)
