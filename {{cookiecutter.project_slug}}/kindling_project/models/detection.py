"""Object detectors. They take normalised images [rows, 3, height, width], and return a dictionary.

When they are given the true objects, they return `losses` [rows]. The true `boxes` [rows, objects,
4] are corners in pixels, and their `classes` [rows, objects] are padded with -1. Each image's loss
is computed alone, so that it does not depend on how the batch is sharded among devices.

Outside training, they also return the likeliest `boxes`, `scores` and `classes` of each image.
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
Detections = dict[str, Tensor]


def detector(
    outputs: int, name: Path, pretrained: bool = True, any_size: bool | None = None, **options: Any
) -> nn.Module:
    """Builds a LightDetector if `name` is a timm backbone, and a TransformersDetector otherwise."""
    if vision.is_timm(name):
        return LightDetector(outputs, name, pretrained, bool(any_size), **options)
    if any_size is False:
        raise UserError(
            "model.any_size=false needs a timm backbone. This detector has its own head."
        )
    return TransformersDetector(outputs, name, pretrained, **options)


def _convolution(inputs: int, outputs: int, size: int, dilation: int = 1) -> nn.Module:
    padding = dilation * (size // 2)
    layer = nn.Conv2d(inputs, outputs, size, padding=padding, dilation=dilation, bias=False)
    return nn.Sequential(layer, nn.GroupNorm(8, outputs), nn.ReLU())


class LightDetector(nn.Module):
    """Predicts one box, and a score for each class, at every cell of a grid over the image.

    The backbone's last three stages are merged into that grid. Every cell near an object's centre
    learns the object's box, which is why a few hundred steps are enough (Liu et al., 2020, TTFNet).

    `any_size` suits large objects too. Dilated layers widen the view, a box's offset is relative to
    its size, all those cells learn the object's class, and their boxes are averaged.
    """

    learning_rate = 2e-4
    #: The head gives a box's four numbers first, and then a logit for each class.
    first_label_row = 4
    #: The standard deviation of the Gaussian around a centre, as a fraction of the box's sides.
    SPREAD = 0.09

    def __init__(
        self,
        outputs: int,
        name: Path,
        pretrained: bool,
        any_size: bool,
        width: int = 64,
        **options: object,
    ) -> None:
        super().__init__()
        self.any_size = any_size
        self.backbone = vision.load_timm(
            name, pretrained, features_only=True, out_indices=(-3, -2, -1), **options
        )
        strides = self.backbone.feature_info.reduction()
        if strides != [8, 16, 32] or getattr(self.backbone, "output_fmt", "NCHW") != "NCHW":
            raise UserError(
                "model.name: the detector needs a convolutional backbone, such as resnet18."
            )
        channels = self.backbone.feature_info.channels()
        self.inlets = nn.ModuleList(_convolution(count, width, 1) for count in channels)
        dilations = (2, 4) if any_size else ()
        self.context = nn.ModuleList(_convolution(width, width, 3, step) for step in dilations)
        self.mergers = nn.ModuleList(_convolution(width, width, 3) for _ in channels)
        hidden_layer = _convolution(width, width, 3)
        output_layer = nn.Conv2d(width, 4 + outputs, 1)
        self.head = nn.Sequential(hidden_layer, output_layer)
        nn.init.normal_(output_layer.weight, std=0.01)
        # Few cells are the centre of an object, so the class logits start low.
        output_layer.bias = nn.Parameter(torch.tensor([0.0] * 4 + [-4.0] * outputs))
        self.new_parameters = {key for key, _ in self.named_parameters() if "backbone" not in key}

    def forward(
        self, images: Tensor, boxes: Tensor | None = None, classes: Tensor | None = None
    ) -> Detections:
        grid = self.head(self._merged_features(images)).float()
        cells = _cell_centres(grid)
        predictions = grid.flatten(2).mT  # [rows, cells, 4 + classes]
        sides = (64 if self.any_size else 32) * predictions[..., 2:4].clamp(max=6).exp()
        centres = cells + (sides.detach() / 4 if self.any_size else 16) * predictions[..., :2]
        predicted_boxes = torch.cat([centres - sides / 2, centres + sides / 2], 2)
        logits = predictions[..., 4:]

        result = {}
        if not self.training:
            result = _likeliest(
                predicted_boxes, logits.sigmoid(), max_iou=0.5, average=self.any_size
            )
        if boxes is not None and classes is not None:
            result["losses"] = self._losses(cells, predicted_boxes, logits, boxes, classes)
        return result

    def _merged_features(self, images: Tensor) -> Tensor:
        """Merges the backbone's stages from the coarsest to the finest, as a feature pyramid."""
        vision.freeze_batchnorm(self.backbone)
        merged = None
        stages = zip(self.backbone(images), self.inlets, self.mergers, strict=True)
        for features, inlet, merge in reversed(list(stages)):
            own = inlet(features)
            if merged is None:
                for layer in self.context:
                    own = own + layer(own)
            else:
                own = own + functional.interpolate(merged, own.shape[2:])
            merged = merge(own)
        assert merged is not None
        return merged

    def _losses(
        self, cells: Tensor, predicted_boxes: Tensor, logits: Tensor, boxes: Tensor, classes: Tensor
    ) -> Tensor:
        """Returns each image's loss, divided by its number of objects."""
        # Each object gets a Gaussian over the cells, which is 1 at the cell nearest its centre.
        is_object = classes >= 0
        centres = (boxes[..., :2] + boxes[..., 2:]) / 2
        sides = boxes[..., 2:] - boxes[..., :2]
        offsets = (cells - centres[:, :, None]) / (self.SPREAD * sides[:, :, None]).clamp(min=3)
        distances = offsets.square().sum(3) / 2  # [rows, objects, cells]
        gaussians = (distances.amin(2, keepdim=True) - distances).exp() * is_object[..., None]

        # Each cell learns the box of the object whose normalised Gaussian is highest there.
        weights, objects = (gaussians / gaussians.sum(2, keepdim=True).clamp(min=1)).max(1)

        # The class scores get a focal loss, against a heatmap of each class's Gaussians.
        class_indices = classes.clamp(min=0)[:, None].expand(-1, len(cells), -1)
        heatmap = torch.zeros_like(logits).scatter_reduce(2, class_indices, gaussians.mT, "amax")
        probabilities = logits.sigmoid()
        as_object = (1 - probabilities) ** 2 * functional.softplus(-logits)
        as_background = (1 - heatmap) ** 4 * probabilities**2 * functional.softplus(logits)
        if self.any_size:
            own_classes = classes.clamp(min=0).gather(1, objects)[..., None]
            object_loss = (weights * as_object.gather(2, own_classes)[..., 0]).sum(1)
        else:
            object_loss = (as_object * (heatmap == 1)).sum((1, 2))
        class_loss = object_loss + as_background.sum((1, 2))

        true_boxes = _select_boxes(boxes, objects)
        box_loss = (weights * _giou_loss(predicted_boxes, true_boxes)).sum(1)
        return (class_loss + 5 * box_loss) / is_object.sum(1).clamp(min=1)


def _giou_loss(first: Tensor, second: Tensor) -> Tensor:
    """Returns 1 minus the generalized IoU of each pair. torchvision's loss waits for the GPU."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        width, height = (high - low).clamp(min=0).unbind(-1)
        return width * height

    (low, high), (other_low, other_high) = first.chunk(2, -1), second.chunk(2, -1)
    overlap = area(low.maximum(other_low), high.minimum(other_high))
    union = area(low, high) + area(other_low, other_high) - overlap
    hull = area(low.minimum(other_low), high.maximum(other_high))
    return 1 - overlap / (union + 1e-7) + (hull - union) / (hull + 1e-7)


def _cell_centres(grid: Tensor) -> Tensor:
    """Returns the x and y of each cell's centre in pixels, as [cells, 2]. A cell is 8 by 8."""
    height, width = grid.shape[2:]
    xs = 8 * torch.arange(width, device=grid.device) + 4
    ys = 8 * torch.arange(height, device=grid.device) + 4
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), 2).flatten(0, 1)


def _select_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """Returns each image's boxes at `indices` [rows, count], as [rows, count, 4]."""
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def _likeliest(
    boxes: Tensor, probabilities: Tensor, max_iou: float | None = None, average: bool = False
) -> Detections:
    """Returns each image's MAX_BOXES likeliest pairs of a box and a class.

    With `max_iou`, a box that overlaps a likelier one of its class by that much gets a score of 0.
    It is not removed, so that the shapes stay fixed for ONNX. With `average` too, each box becomes
    the weighted mean of those that nearly coincide with it.
    """
    num_classes = probabilities.shape[2]
    pairs = probabilities.flatten(1)
    scores, candidates = pairs.topk(min(5 * MAX_BOXES, pairs.shape[1]))
    classes = candidates % num_classes
    boxes = _select_boxes(boxes, candidates // num_classes)
    left = scores
    if max_iou:
        overlaps = ops.box_iou(boxes, boxes) * (classes[:, None] == classes[..., None])
        left = scores * (overlaps.triu(1).amax(1) < max_iou)
    best_scores, best = left.topk(min(MAX_BOXES, scores.shape[1]))
    best_boxes, best_classes = _select_boxes(boxes, best), classes.gather(1, best)
    if average:
        is_same_class = best_classes[..., None] == classes[:, None]
        votes = (ops.box_iou(best_boxes, boxes) > 0.6) * is_same_class * scores[:, None] ** 2
        votes = votes / votes.sum(2, keepdim=True).clamp(min=1e-20)
        best_boxes = (votes[..., None] * boxes[:, None]).sum(2)
    return {"boxes": best_boxes, "scores": best_scores, "classes": best_classes}


class TransformersDetector(nn.Module):
    """Wraps DETR or one of its descendants, and trains it with its own loss."""

    learning_rate = 4e-5

    def __init__(self, outputs: int, name: Path, pretrained: bool, **options: object) -> None:
        super().__init__()
        auto_class = AutoModelForObjectDetection
        loaded = hub.load_transformer(auto_class, name, pretrained, options, outputs)
        self.network, self.new_parameters, self.pretrained_labels = loaded
        self.outputs = outputs
        # These models' losses need only their final outputs. The others, such as RT-DETR, compute
        # further losses inside the network, so in training each image goes through it alone.
        config = self.network.config
        has_plain_loss = config.model_type in ("detr", "yolos", "table-transformer")
        self.takes_batches = has_plain_loss and not getattr(config, "auxiliary_loss", False)

    def forward(
        self, images: Tensor, boxes: Tensor | None = None, classes: Tensor | None = None
    ) -> Detections:
        vision.freeze_batchnorm(self.network)
        height, width = images.shape[2:]
        size = images.new_tensor([width, height, width, height], dtype=torch.float32)
        labels = []
        if boxes is not None and classes is not None:
            labels = _transformers_labels(boxes / size, classes)
        if labels and not self.takes_batches:
            if self.training and any("FSDP" in type(own).__name__ for own in self.modules()):
                raise UserError("This detector cannot be trained with FSDP. Use DDP.")
            pairs = zip(images.split(1), labels, strict=True)
            outputs = [self.network(image, labels=[label]) for image, label in pairs]
            losses = [output.loss for output in outputs]
        else:
            outputs = [self.network(images)]
        logits = torch.cat([output.logits.float() for output in outputs])
        predicted_boxes = torch.cat([output.pred_boxes.float() for output in outputs])

        result = {}
        if not self.training:
            has_background = logits.shape[2] > self.outputs
            probabilities = logits.softmax(2)[..., :-1] if has_background else logits.sigmoid()
            corners = ops.box_convert(predicted_boxes, "cxcywh", "xyxy") * size
            result = _likeliest(corners, probabilities)
        if labels and self.takes_batches:
            losses = list(map(self._image_loss, logits.split(1), predicted_boxes.split(1), labels))
        return result | ({"losses": torch.stack(losses)} if labels else {})

    def _image_loss(self, logits: Tensor, boxes: Tensor, label: dict[str, Tensor]) -> Tensor:
        config = self.network.config
        return self.network.loss_function(logits, [label], logits.device, boxes, config)[0]


def _transformers_labels(boxes: Tensor, classes: Tensor) -> list[dict[str, Tensor]]:
    """Returns a dictionary for each image, without padding. Its boxes are centres and sides."""
    boxes = ops.box_convert(boxes, "xyxy", "cxcywh")
    labels = []
    for image_boxes, image_classes in zip(boxes, classes, strict=True):
        is_object = image_classes >= 0
        labels.append({"class_labels": image_classes[is_object], "boxes": image_boxes[is_object]})
    return labels
