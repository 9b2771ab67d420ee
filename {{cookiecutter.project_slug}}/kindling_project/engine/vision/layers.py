"""Layers for image models."""

import torch
from torch import Tensor, nn


class Normalise(nn.Module):
    """Turns uint8 [rows, height, width, 3] into a model's input, [rows, 3, height, width].

    The result keeps the channels last in memory, which is the quickest layout.
    """

    #: This tells the engine to tune the convolutions for images of one size and layout.
    gives_images = True
    scale: Tensor
    shift: Tensor

    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        means, stds = torch.tensor([mean, std])[..., None, None]
        self.register_buffer("scale", 1 / (255 * stds), persistent=False)
        self.register_buffer("shift", -means / stds, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2).to(self.scale.dtype).mul_(self.scale).add_(self.shift)


class GridPool(nn.Module):
    """AdaptiveAvgPool2d as two matrix products. On Apple's GPUs, that layer refuses most sizes."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, features: Tensor) -> Tensor:
        height, width = features.shape[2:]
        if height % self.side == 0 and width % self.side == 0:
            return nn.functional.avg_pool2d(features, (height // self.side, width // self.side))
        return self._weights(height).to(features) @ features @ self._weights(width).to(features).T

    def _weights(self, length: int) -> Tensor:
        """Returns a matrix [side, length] in which each row averages the pixels of one cell."""
        cells = torch.arange(self.side)[:, None]
        pixels = torch.arange(length)
        after_start = (pixels + 1) * self.side > cells * length
        before_end = pixels * self.side < (cells + 1) * length
        inside = after_start & before_end
        return inside / inside.sum(1, keepdim=True)


def freeze_batchnorm(network: nn.Module) -> None:
    """Keeps BatchNorm's statistics, which the few images on one device would only spoil.

    Call it in `forward`, since Lightning puts every layer back into training mode.
    """
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm):
            layer.training = False
