"""Maps a recording to a class, several labels or a number.

Training takes one random window of a long recording. Evaluation averages the logits of several
windows that are spread across it. supervised.py has the loss and the metrics.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..engine import Columns, Rows, audio
from .supervised import Supervised


class AudioPreprocessor(audio.Recordings):
    roles = ("audio", "label")
    has_target = True  # The engine encodes the label, and adds it to each batch as "label".
    collate_settings = ("seconds", "windows")

    def collate(self, rows: Rows) -> Columns:
        length = self.clip_length
        clips = []
        for samples, draw in zip(rows.lists("samples"), rows.random(1), strict=True):
            if rows.training:
                start = int(draw[0] * max(0, len(samples) - length))
                clips.append([samples[start : start + length]])
            else:
                clips.append(audio.evaluation_windows(samples, length, self.windows))
        return self.batch_of_clips(rows, clips)


class AudioClassification(Supervised):
    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        return model(outputs=self.target.width)

    def forward(self, batch: Columns) -> Tensor:
        logits = self.model(audio.model_inputs(batch), batch.get("lengths")).float()
        clip_rows = batch["clip_rows"]
        if len(clip_rows) == batch["rows"]:
            return logits
        sums = logits.new_zeros(batch["rows"], logits.shape[1]).index_add(0, clip_rows, logits)
        return sums / clip_rows.bincount()[:, None]

    def example(self, preprocessor: AudioPreprocessor, rows: int, length: int) -> dict[str, Tensor]:
        """Makes up inputs, on which export.py traces and checks the model."""
        waves = list(torch.randn(rows, preprocessor.rate * length // 20).numpy())
        inputs = preprocessor.extractor(waves, sampling_rate=preprocessor.rate, return_tensors="pt")
        return {name: values for name, values in inputs.items() if name != "attention_mask"}
