"""A transformers audio classifier whose answer for a clip does not depend on its padding."""

from pathlib import Path

from torch import Tensor, nn
from transformers import AutoModelForAudioClassification

from ..engine import audio, hub


class AudioClassifier(nn.Module):
    """Takes what the model's feature extractor gives, and returns logits [clips, outputs]."""

    def __init__(
        self, outputs: int, name: Path, pretrained: bool = True, **options: object
    ) -> None:
        super().__init__()
        options = audio.steady_settings(name) | options
        auto_class = AutoModelForAudioClassification
        loaded = hub.load_transformer(auto_class, name, pretrained, options, outputs)
        self.network, self.new_parameters, self.pretrained_labels = loaded
        self.learning_rate = hub.fine_tuning_rate(self.network) if pretrained else 1e-3
        hub.speed_up_dropout(self.network)
        hub.always_mask(self.network)
        if pretrained and hasattr(self.network, "freeze_feature_encoder"):
            self.network.freeze_feature_encoder()
        audio.normalise_without_padding(self.network)

    def forward(self, inputs: dict[str, Tensor], lengths: list[int] | None = None) -> Tensor:
        """`lengths` counts each clip's samples, where the inputs are padded waveforms."""
        audio.set_clip_lengths(self.network, lengths)
        return self.network(**inputs).logits
