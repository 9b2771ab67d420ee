"""Object detectors. They take normalised images [rows, 3, height, width].

Given the true `boxes` [rows, most, 4] as corners in pixels, and their `classes` [rows, most] padded
with -1, they return `losses` [rows]. Outside training they also return the likeliest `boxes`,
`scores` and `classes` of each image. Each loss is of one image alone, so that it does not depend on
how a batch is shared among devices.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops
from transformers import AutoModelForObjectDetection

from ..engine import UserError, hub, vision

MAX_BOXES = 100
Found = dict[str, Tensor]


def detector(outputs: int, name: Path, pretrained: bool = True, **options: Any) -> nn.Module:
    """A LightDetector on a timm backbone, or a transformers detector, as config.json says."""
    kind = LightDetector if vision.is_timm(name) else TransformersDetector
    return kind(outputs, name, pretrained, **options)


def _convolution(inputs: int, outputs: int, size: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.GroupNorm(8, outputs), nn.ReLU())


class LightDetector(nn.Module):
    """Marks objects' centres on one grid, and gives a box at each cell.

    The backbone's last three stages are merged into the grid. Every cell near a centre learns that
    object's box, which is why a few hundred steps are enough (Liu et al., 2020, TTFNet).
    """

    learning_rate = 2e-4
    #: The head gives a box's four numbers first, and then a logit for each class.
    first_label_row = 4
    #: A centre's Gaussian, as a share of its box's sides.
    SPREAD = 0.09

    def __init__(
        self, outputs: int, name: Path, pretrained: bool, width: int = 64, **options: object
    ) -> None:
        super().__init__()
        self.backbone = vision.load_timm(
            name, pretrained, features_only=True, out_indices=(-3, -2, -1), **options
        )
        strides = self.backbone.feature_info.reduction()
        if strides != [8, 16, 32] or getattr(self.backbone, "output_fmt", "NCHW") != "NCHW":
            raise UserError("model.name: the detector needs a convolutional backbone, as resnet18.")
        channels = self.backbone.feature_info.channels()
        self.inlets = nn.ModuleList(_convolution(count, width, 1) for count in channels)
        self.mergers = nn.ModuleList(_convolution(width, width, 3) for _ in channels)
        self.head = nn.Sequential(_convolution(width, width, 3), nn.Conv2d(width, outputs + 4, 1))
        last: Any = self.head[-1]
        nn.init.normal_(last.weight, std=0.01)
        last.bias.data.copy_(torch.tensor([0.0] * 4 + [-4.0] * outputs))  # centres are rare
        self.new_parameters = {k for k, _ in self.named_parameters() if "backbone" not in k}

    def forward(
        self, images: Tensor, boxes: Tensor | None = None, classes: Tensor | None = None
    ) -> Found:
        # BatchNorm keeps its statistics, which a device's few images would only spoil.
        for layer in self.backbone.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm):
                layer.training = False
        grid = None
        stages = zip(self.backbone(images), self.inlets, self.mergers, strict=True)
        for features, inlet, merge in reversed(list(stages)):
            above = 0 if grid is None else functional.interpolate(grid, features.shape[2:])
            grid = merge(inlet(features) + above)
        grid = self.head(grid).float()
        xs, ys = (8 * torch.arange(n, device=grid.device) + 4 for n in grid.shape[:1:-1])
        cells = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), 2).flatten(0, 1)
        values = grid.flatten(2).mT
        centres = cells + 16 * values[..., :2]
        sides = 32 * values[..., 2:4].clamp(max=6).exp()
        guesses = torch.cat([centres - sides / 2, centres + sides / 2], 2)
        logits = values[..., 4:]
        found = {} if self.training else _likeliest(guesses, logits.sigmoid(), overlap=0.5)
        if boxes is not None and classes is not None:
            found["losses"] = self._losses(cells, guesses, logits, boxes, classes)
        return found

    def _losses(
        self, cells: Tensor, guesses: Tensor, logits: Tensor, boxes: Tensor, classes: Tensor
    ) -> Tensor:
        real = classes >= 0
        centres, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
        offsets = (cells - centres[:, :, None]) / (self.SPREAD * sides[:, :, None]).clamp(min=3)
        distance = offsets.square().sum(3) / 2
        nearness = (distance.amin(2, keepdim=True) - distance).exp() * real[..., None]

        kinds = classes.clamp(min=0)[:, None].expand(-1, len(cells), -1)
        heat = torch.zeros_like(logits).scatter_reduce(2, kinds, nearness.mT, "amax")
        probability = logits.sigmoid()
        missed = (1 - probability) ** 2 * functional.softplus(-logits)
        false = (1 - heat) ** 4 * probability**2 * functional.softplus(logits)
        finding = torch.where(heat == 1, missed, false).sum((1, 2))

        weight, owner = (nearness / nearness.sum(2, keepdim=True).clamp(min=1)).max(1)
        wanted = boxes.gather(1, owner[..., None].expand(-1, -1, 4))
        fitting = (weight * ops.generalized_box_iou_loss(guesses, wanted)).sum(1)
        return (finding + 5 * fitting) / real.sum(1).clamp(min=1)


def _likeliest(boxes: Tensor, probabilities: Tensor, overlap: float | None = None) -> Found:
    """A box that overlaps a likelier one of its class scores 0. Shapes stay fixed, for ONNX."""
    kinds, flat = probabilities.shape[2], probabilities.flatten(1)
    scores, places = flat.topk(min(5 * MAX_BOXES, flat.shape[1]))
    classes = places % kinds
    boxes = boxes.gather(1, (places // kinds)[..., None].expand(-1, -1, 4))
    if overlap:
        rivals = ops.box_iou(boxes, boxes) * (classes[:, None] == classes[..., None])
        scores = scores * (rivals.triu(1).amax(1) < overlap)
    scores, kept = scores.topk(min(MAX_BOXES, scores.shape[1]))
    boxes = boxes.gather(1, kept[..., None].expand(-1, -1, 4))
    return {"boxes": boxes, "scores": scores, "classes": classes.gather(1, kept)}


class TransformersDetector(nn.Module):
    """DETR and its descendants, with their own losses."""

    learning_rate = 2e-5

    def __init__(self, outputs: int, name: Path, pretrained: bool, **options: object) -> None:
        super().__init__()
        auto_class = AutoModelForObjectDetection
        loaded = hub.load_transformer(auto_class, name, pretrained, options, outputs)
        self.network, self.new_parameters, self.pretrained_labels = loaded
        self.outputs = outputs
        # The others compute further losses inside the network, for the batch as a whole.
        self.by_image = self.network.config.model_type in ("detr", "yolos", "table-transformer")
        self.by_image &= not getattr(self.network.config, "auxiliary_loss", False)

    def forward(
        self, images: Tensor, boxes: Tensor | None = None, classes: Tensor | None = None
    ) -> Found:
        size = images.new_tensor([images.shape[3], images.shape[2]] * 2, dtype=torch.float32)
        labels = []
        if boxes is not None and classes is not None:
            pairs = zip(ops.box_convert(boxes / size, "xyxy", "cxcywh"), classes, strict=True)
            labels = [{"class_labels": own[own >= 0], "boxes": box[own >= 0]} for box, own in pairs]
        output = self.network(images, labels=None if self.by_image else labels or None)
        logits = output.logits.float()
        guesses = output.pred_boxes.float()
        found = {}
        if not self.training:
            has_background = logits.shape[2] > self.outputs
            probabilities = logits.softmax(2)[..., :-1] if has_background else logits.sigmoid()
            found = _likeliest(ops.box_convert(guesses, "cxcywh", "xyxy") * size, probabilities)
        if labels and self.by_image:
            loss, config = self.network.loss_function, self.network.config
            each = zip(logits.split(1), labels, guesses.split(1), strict=True)
            found["losses"] = torch.stack(
                [loss(a, [b], a.device, c, config)[0] for a, b, c in each]
            )
        elif labels:
            found["losses"] = output.loss.expand(len(images))
        return found
