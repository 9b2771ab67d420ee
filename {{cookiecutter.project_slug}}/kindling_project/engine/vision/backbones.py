"""Loads pretrained image models from timm or transformers."""

import json
from pathlib import Path
from typing import Any

import timm
from torch import nn
from transformers import AutoModelForImageClassification

from ..errors import UserError
from ..hub.loading import Loaded, Options, load_transformer
from ..pretrained import has_weights


def is_timm(folder: Path) -> bool:
    return "architecture" in json.loads((folder / "config.json").read_bytes())


def load_timm(folder: Path, pretrained: bool, **options: object) -> Any:
    if pretrained and not has_weights(folder):
        raise UserError(f"{folder} has no weights. To start from scratch: model.pretrained=false.")
    try:
        return timm.create_model(f"local-dir:{folder}", pretrained, **options)
    except TypeError as error:
        raise UserError(f"The timm model in {folder} refuses an argument: {error}") from error


def load_classifier(folder: Path, pretrained: bool, options: Options, outputs: int) -> Loaded:
    """Loads a timm or a transformers model, as its config.json says, with a head for `outputs`."""
    if not is_timm(folder):
        auto_class = AutoModelForImageClassification
        return load_transformer(auto_class, folder, pretrained, options, outputs)
    network = load_timm(folder, pretrained, num_classes=outputs, **options)
    if not pretrained:
        return Loaded(network, set())
    head = list(network.get_classifier().parameters())
    for parameter in head:  # Some architectures start it so large that it upsets the features.
        nn.init.normal_(parameter, std=0.01)
    names = {name for name, parameter in network.named_parameters() if parameter in set(head)}
    return Loaded(network, {f"network.{name}" for name in names})
