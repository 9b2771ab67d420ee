"""Image classifiers. They take normalised images [rows, 3, height, width] and give logits."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from transformers import AutoModelForImageClassification

from ..engine.errors import UserError
from ..engine.hub.loading import fine_tuning_rate, load_transformer
from ..engine.pretrained import has_weights


class Normalise(nn.Module):
    """uint8 [rows, height, width, 3] to a model's input. It is channels-last, which is quickest."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        means, stds = torch.tensor([mean, std])[..., None, None]
        self.register_buffer("scale", 1 / (255 * stds), persistent=False)
        self.register_buffer("shift", -means / stds, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2).to(self.scale.dtype).mul_(self.scale).add_(self.shift)


class ImageClassifier(nn.Module):
    """A timm or a transformers model, as its config.json says, with a new head."""

    def __init__(self, outputs: int, name: Path, pretrained: bool = True, **options: Any) -> None:
        super().__init__()
        if is_timm(name):
            self.network, new = _timm_classifier(name, outputs, pretrained, options)
        else:
            auto_class = AutoModelForImageClassification
            self.network, new = load_transformer(
                auto_class, name, pretrained, options, num_labels=outputs
            )
        self.new_parameters = {f"network.{key}" for key in new}
        # BatchNorm networks want a large rate, at which a transformer forgets what it knew.
        has_batchnorm = any(isinstance(layer, nn.BatchNorm2d) for layer in self.modules())
        self.learning_rate = 5e-4 if has_batchnorm or not pretrained else fine_tuning_rate(self) / 5

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(images)
        return output if isinstance(output, Tensor) else output.logits


def is_timm(folder: Path) -> bool:
    return "architecture" in json.loads((folder / "config.json").read_bytes())


def load_timm(folder: Path, pretrained: bool, **options: Any) -> Any:
    if pretrained and not has_weights(folder):
        raise UserError(f"{folder} has no weights. To start from scratch: model.pretrained=false.")
    try:
        return timm.create_model(f"local-dir:{folder}", pretrained, **options)
    except TypeError as error:
        raise UserError(f"The timm model in {folder} refuses an argument: {error}") from error


def _timm_classifier(
    folder: Path, outputs: int, pretrained: bool, options: dict[str, Any]
) -> tuple[nn.Module, set[str]]:
    network = load_timm(folder, pretrained, num_classes=outputs, **options)
    if not pretrained:
        return network, set()
    head = list(network.get_classifier().parameters())
    for parameter in head:  # some architectures start it so large that it upsets the features
        nn.init.normal_(parameter, std=0.01)
    return network, {key for key, p in network.named_parameters() if any(p is new for new in head)}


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
        """A matrix [side, length] in which each row averages the pixels of one cell."""
        cells, pixels = torch.arange(self.side)[:, None], torch.arange(length)
        inside = ((pixels + 1) * self.side > cells * length) & (
            pixels * self.side < (cells + 1) * length
        )
        return inside / inside.sum(1, keepdim=True)


class SmallConvNet(nn.Sequential):
    """For small images, from scratch. It has no BatchNorm, whose result depends on the devices."""

    def __init__(self, outputs: int, width: int = 32, dropout: float = 0.2) -> None:
        def block(inputs: int, channels: int) -> nn.Module:
            convolution = nn.Conv2d(inputs, channels, 3, padding=1)
            return nn.Sequential(convolution, nn.GroupNorm(8, channels), nn.ReLU())

        super().__init__(
            block(3, width),
            block(width, 2 * width),
            nn.MaxPool2d(2),
            block(2 * width, 2 * width),
            GridPool(4),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(32 * width, outputs),
        )
