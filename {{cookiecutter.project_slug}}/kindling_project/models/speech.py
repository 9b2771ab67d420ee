"""Speech recognizers from transformers: Whisper, and models that are trained with CTC.

Both take what the model's feature extractor gives. `forward` gives a loss for each loss term, and
`transcribe` gives each clip's text.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    AutoConfig,
    AutoModelForCTC,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
    GenerationConfig,
)

from ..engine import audio, hub

Inputs = dict[str, Tensor]


def recognizer(name: Path, pretrained: bool = True, **options: Any) -> nn.Module:
    if AutoConfig.from_pretrained(name, trust_remote_code=False).model_type == "whisper":
        return Whisper(name, pretrained, options)
    return Ctc(name, pretrained, options)


class Whisper(nn.Module):
    def __init__(self, name: Path, pretrained: bool, options: dict[str, Any]) -> None:
        super().__init__()
        loaded = hub.load_transformer(AutoModelForSpeechSeq2Seq, name, pretrained, options)
        self.network, self.new_parameters, _ = loaded
        self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.network.generation_config = GenerationConfig.from_pretrained(name)
        self.learning_rate = hub.fine_tuning_rate(self.network) / 3 if pretrained else 1e-3

    def set_language(self, language: str | None) -> None:
        if language:
            self.network.generation_config.language = language
            self.network.generation_config.task = "transcribe"
            self.network.generation_config.forced_decoder_ids = None

    def forward(self, inputs: Inputs, batch: dict[str, Any]) -> Tensor:
        """Returns the loss of each token after the prefix that names the language and the task."""
        tokens = batch["tokens"]
        states = self.network.model(**inputs, decoder_input_ids=tokens[:, :-1], use_cache=False)[0]
        places = batch["label_positions"]
        logits = self.network.proj_out(states.flatten(0, 1)[places]).float()
        return functional.cross_entropy(logits, tokens[:, 1:].flatten()[places], reduction="none")

    def transcribe(self, inputs: Inputs, batch: dict[str, Any]) -> list[str]:
        # Nobody speaks this fast. The limit stops a model that repeats itself.
        room = self.network.config.max_target_positions - 4
        limits = [min(room, 16 + round(40 * seconds)) for seconds in batch["seconds"]]
        tokens = self.network.generate(inputs["input_features"], max_length=max(limits))
        kept = [own[:limit] for own, limit in zip(tokens.tolist(), limits, strict=True)]
        return self.tokenizer.batch_decode(kept, skip_special_tokens=True)


class Ctc(nn.Module):
    def __init__(self, name: Path, pretrained: bool, options: dict[str, Any]) -> None:
        super().__init__()
        options = audio.steady_settings(name) | options
        loaded = hub.load_transformer(AutoModelForCTC, name, pretrained, options)
        self.network, self.new_parameters, _ = loaded
        self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.learning_rate = hub.fine_tuning_rate(self.network) if pretrained else 1e-3
        hub.speed_up_dropout(self.network)
        hub.always_mask(self.network)
        if pretrained and hasattr(self.network, "freeze_feature_encoder"):
            self.network.freeze_feature_encoder()
        audio.normalise_without_padding(self.network)

    def frames(self, inputs: Inputs, batch: dict[str, Any]) -> tuple[Tensor, list[int]]:
        """Returns logits [clips, frames, tokens], and how many frames of each clip are real."""
        audio.set_clip_lengths(self.network, batch["lengths"])
        counts = self.network._get_feat_extract_output_lengths(torch.tensor(batch["lengths"]))
        return self.network(**inputs).logits.float(), counts.tolist()

    def forward(self, inputs: Inputs, batch: dict[str, Any]) -> Tensor:
        """Returns each clip's loss, divided by the length of its transcript."""
        logits, counts = self.frames(inputs, batch)
        # On a GPU, this loss has no deterministic gradient.
        device = "cpu" if torch.are_deterministic_algorithms_enabled() else logits.device
        losses = functional.ctc_loss(
            logits.log_softmax(2).transpose(0, 1).to(device),
            batch["tokens"].to(device),
            torch.tensor(counts),
            torch.tensor(batch["token_counts"]),
            blank=self.network.config.pad_token_id,
            reduction="none",
            zero_infinity=True,  # A transcript with more tokens than frames teaches nothing.
        )
        return (losses / losses.new_tensor(batch["token_counts"])).to(logits.device)

    def transcribe(self, inputs: Inputs, batch: dict[str, Any]) -> list[str]:
        """Takes each frame's likeliest token. The tokenizer merges repeats, and drops blanks."""
        logits, counts = self.frames(inputs, batch)
        pairs = zip(logits.argmax(2).tolist(), counts, strict=True)
        return self.tokenizer.batch_decode([own[:count] for own, count in pairs])
