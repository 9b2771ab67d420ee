"""A pretrained encoder under a light U-Net decoder.

It maps normalised images [rows, 3, height, width] to logits [rows, classes, height, width].
"""

import inspect
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel

from ..engine import hub, vision


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.GroupNorm(4, outputs), nn.ReLU())


class Segmenter(nn.Module):
    """`name` is a timm or a transformers model. The decoder is narrower at finer stages."""

    def __init__(
        self, outputs: int, tile: int, name: Path, pretrained: bool, width: int = 64, **options: Any
    ) -> None:
        super().__init__()
        self.is_timm = vision.is_timm(name)
        if self.is_timm:
            self.backbone = vision.load_timm(name, pretrained, features_only=True, **options)
        else:
            self.backbone = hub.load_transformer(AutoModel, name, pretrained, options).network
        has_batchnorm = any(isinstance(layer, nn.BatchNorm2d) for layer in self.modules())
        self.learning_rate = 3e-4 if has_batchnorm or not pretrained else 3e-5
        self.stem = _convolution(3, 16, 3, stride=2)  # Not every encoder keeps fine detail.

        with torch.no_grad():
            stages = self.stages(torch.zeros(1, 3, tile, tile))
        self.train()
        widths = [max(16, min(width, width * tile // own.shape[2] // 8)) for own in stages]
        self.inlets = nn.ModuleList(
            nn.Conv2d(own.shape[1], size, 1) for own, size in zip(stages, widths, strict=True)
        )
        self.mergers = nn.ModuleList(
            _convolution(size, finer, 3)
            for size, finer in zip(widths, [*widths[1:], widths[-1]], strict=True)
        )
        self.head = nn.Conv2d(widths[-1], outputs, 3, padding=1)
        self.new_parameters = {key for key, _ in self.named_parameters() if "backbone" not in key}

    def stages(self, images: Tensor) -> list[Tensor]:
        """Returns the last features of each resolution, the coarsest first."""
        vision.freeze_batchnorm(self.backbone)
        if not self.is_timm:
            features = self.hidden_states(images)
        elif getattr(self.backbone, "output_fmt", "NCHW") == "NHWC":
            features = [own.permute(0, 3, 1, 2) for own in self.backbone(images)]
        else:
            features = self.backbone(images)
        by_size = {int(own.shape[2]): own for own in features}
        if int(images.shape[2]) // 2 not in by_size:
            by_size[int(images.shape[2]) // 2] = self.stem(images)
        return [by_size[size] for size in sorted(by_size)]

    def hidden_states(self, images: Tensor) -> list[Tensor]:
        """Lays the patches of a vision transformer out as a grid."""
        options = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in inspect.signature(self.backbone.forward).parameters:
            options["interpolate_pos_encoding"] = True
        output = self.backbone(images, **options)
        states = output.get("reshaped_hidden_states") or output.hidden_states
        if states[-1].ndim == 4:
            return list(states)
        side = math.isqrt(states[-1].shape[1])  # Class tokens come before the patches.
        return [output.last_hidden_state[:, -side * side :].mT.unflatten(2, (side, side))]

    def forward(self, images: Tensor) -> Tensor:
        merged = None
        for own, inlet, merge in zip(self.stages(images), self.inlets, self.mergers, strict=True):
            coarser = 0 if merged is None else _resized(merged, own)
            merged = merge(inlet(own) + coarser)
        return _resized(self.head(merged), images)


def _resized(features: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(features, like.shape[2:], mode="bilinear")
