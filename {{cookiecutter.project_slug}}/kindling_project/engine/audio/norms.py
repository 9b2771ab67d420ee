"""Keeps a clip's padding out of a model's normalisation.

wav2vec2-base and similar models normalise their first layer over time. They would count the padding
too, and a clip's answer would then depend on the other clips in its batch.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


class UnpaddedNorm(nn.GroupNorm):
    """A GroupNorm that normalises each row over only its first `lengths[row]` frames."""

    lengths: list[int] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.lengths is None:
            return super().forward(input)
        rows = []
        for row, length in zip(input.split(1), self.lengths, strict=True):
            normalised = super().forward(row[..., :length])
            rows.append(nn.functional.pad(normalised, (0, input.shape[2] - length)))
        return torch.cat(rows)


def normalise_without_padding(network: PreTrainedModel) -> None:
    """Replaces that layer's norm, if the model has one. Its parameters keep their names."""
    if getattr(network.config, "feat_extract_norm", None) != "group":
        return
    layer = network.base_model.feature_extractor.conv_layers[0]
    norm = UnpaddedNorm(layer.layer_norm.num_groups, layer.layer_norm.num_channels)
    norm.weight, norm.bias = layer.layer_norm.weight, layer.layer_norm.bias
    layer.layer_norm = norm


def set_clip_lengths(network: PreTrainedModel, lengths: list[int] | None) -> None:
    """Tells the norm how many samples each clip of the next batch has."""
    for norm in network.modules():
        if isinstance(norm, UnpaddedNorm):
            kernel, stride = network.config.conv_kernel[0], network.config.conv_stride[0]
            norm.lengths = lengths and [(length - kernel) // stride + 1 for length in lengths]
