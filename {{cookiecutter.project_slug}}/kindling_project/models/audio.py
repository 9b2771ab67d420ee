"""A transformers audio classifier whose answer for a clip does not depend on its padding."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForAudioClassification

from ..engine.hub.cpu import quicken_dropout
from ..engine.hub.loading import fine_tuning_rate, load_transformer


class UnpaddedNorm(nn.GroupNorm):
    """wav2vec2-base and its kin normalise over time, and would count the padding too."""

    lengths: list[int] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.lengths is None:
            return super().forward(input)
        norm, width = super().forward, input.shape[2]
        rows = zip(input.split(1), self.lengths, strict=True)
        return torch.cat([nn.functional.pad(norm(row[..., :n]), (0, width - n)) for row, n in rows])


class AudioClassifier(nn.Module):
    """Takes what the model's feature extractor gives, and gives logits [clips, outputs]."""

    def __init__(self, outputs: int, name: Path, pretrained: bool = True, **options: Any) -> None:
        super().__init__()
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        for key in filter(config.to_dict().__contains__, ("layerdrop", "encoder_layerdrop")):
            options.setdefault(key, 0.0)  # under FSDP, ranks that skip different layers would hang
        self.network, new = load_transformer(
            AutoModelForAudioClassification, name, pretrained, options, num_labels=outputs
        )
        self.new_parameters = {f"network.{key}" for key in new}
        self.learning_rate = fine_tuning_rate(self.network) if pretrained else 1e-3
        quicken_dropout(self.network)
        if pretrained and hasattr(self.network, "freeze_feature_encoder"):
            self.network.freeze_feature_encoder()
        if getattr(config, "feat_extract_norm", None) == "group":
            first = self.network.base_model.feature_extractor.conv_layers[0]
            norm = UnpaddedNorm(first.layer_norm.num_groups, first.layer_norm.num_channels)
            norm.weight, norm.bias = first.layer_norm.weight, first.layer_norm.bias
            first.layer_norm = norm

    def forward(self, inputs: dict[str, Tensor], samples: list[int] | None = None) -> Tensor:
        """`samples` are the clips' lengths, where they are padded waveforms."""
        config = self.network.config
        for norm in (layer for layer in self.modules() if isinstance(layer, UnpaddedNorm)):
            kernel, stride = config.conv_kernel[0], config.conv_stride[0]
            norm.lengths = samples and [(count - kernel) // stride + 1 for count in samples]
        return self.network(**inputs).logits
