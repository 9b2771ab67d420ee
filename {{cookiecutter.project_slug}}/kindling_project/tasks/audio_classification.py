"""A recording to classes, several labels or a number.

Each file is decoded once, to one channel at the model's rate. Training takes a random window of a
long recording, and evaluation averages over windows that are spread across it.
"""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import soundfile
import soxr
import torch
import xxhash
from torch import Tensor, nn
from transformers import AutoFeatureExtractor, Wav2Vec2FeatureExtractor

from ..engine.errors import UserError
from ..engine.preprocessing.preprocessor import Preprocessor, Stats
from ..engine.preprocessing.rows import Rows, list_column
from ..engine.sources.folders import find_class_folders
from .supervised import Supervised

SUFFIXES: tuple[str, ...] = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3")
SUFFIXES += (".aif", ".aiff", ".au", ".m4a", ".aac")
#: A shorter recording is filled up with silence, as models need a few frames.
LEAST_SECONDS = 0.25
MAX_SECONDS = 2 * 3600


def decode(file: dict[str, Any], rate: int) -> np.ndarray:
    """float32 samples of one channel. Raises OSError, ValueError or SoundFileError."""
    source = io.BytesIO(file["bytes"]) if file["bytes"] else open(file["path"] or "", "rb")  # noqa: SIM115
    with source, soundfile.SoundFile(source) as sound:
        if not 0 < sound.frames <= MAX_SECONDS * sound.samplerate:
            raise ValueError(f"it is empty, or over the limit of {MAX_SECONDS // 3600} hours")
        blocks = sound.blocks(1 << 20, dtype="float32", always_2d=True)
        samples = np.nan_to_num(np.concatenate([block.mean(1) for block in blocks]), False, 0, 0, 0)
        if sound.samplerate != rate:
            samples = soxr.resample(samples, sound.samplerate, rate)
    return np.pad(samples, (0, max(0, round(LEAST_SECONDS * rate) - len(samples))))


class AudioPreprocessor(Preprocessor):
    """The arguments are explained in configs/experiment/audio_classification.yaml."""

    roles = ("audio", "label")
    has_target = True
    layouts = (find_class_folders,)
    encode_batch_size = 16
    collate_settings = ("seconds", "windows")
    file_roles = {"audio": SUFFIXES}  # noqa: RUF012

    def __init__(self, name: Path, seconds: float, windows: int) -> None:
        try:
            self.extractor = AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"model.name: {name} has no feature extractor: {error}") from error
        if seconds < LEAST_SECONDS or windows < 1:
            raise UserError(f"preprocessor.seconds is {LEAST_SECONDS} or more, .windows 1 or more.")
        self.folder, self.rate, self.windows = name, self.extractor.sampling_rate, windows
        self.length = round(seconds * self.rate)

    def cache_key(self) -> object:
        return self.rate

    def survey(self, rows: pa.Table) -> Stats:
        return {"sampling_rate": self.rate}

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        """Samples are kept as int16, each recording by its own `gain`."""
        recordings, gains, reasons = [], [], []
        for file in rows["audio"].to_pylist():
            try:
                samples, reason = decode(file, self.rate), None
            except (OSError, ValueError, soundfile.SoundFileError) as error:
                cause = getattr(error, "error_string", error)
                samples, reason = np.zeros(1), f"unreadable audio: {cause}"
            gains.append(float(np.abs(samples).max()) / 32767 or 1.0)
            recordings.append((samples / gains[-1]).round().astype(np.int16))
            reasons.append(reason)
        return {
            "samples": list_column(recordings, np.int16),
            "gain": np.array(gains, np.float32),
            "key": np.array([xxhash.xxh3_64_intdigest(own.data) for own in recordings], np.uint64),
            "reason": reasons,
        }

    def count_truncated(self, rows: Rows) -> int:
        lengths = [len(samples) for samples in rows.lists("samples")] if len(rows) else []
        return sum(length > self.windows * self.length for length in lengths)

    def collate(self, rows: Rows) -> dict[str, Any]:
        """A model's `inputs`, or int16 `waves` if it reads waveforms. Clips have `owners`."""
        clips, owners = [], []
        for row, (samples, draw) in enumerate(
            zip(rows.lists("samples"), rows.random(1), strict=True)
        ):
            room = max(0, len(samples) - self.length)
            count = -(-len(samples) // self.length)
            shares = draw if rows.training else np.linspace(0, 1, min(count, self.windows))
            if not rows.training and len(shares) == 1:
                shares += 0.5
            clips += [samples[start : start + self.length] for start in (shares * room).astype(int)]
            owners += [row] * len(shares)
        gains = rows.array("gain")[owners]
        batch = {"owners": torch.tensor(owners), "rows": len(rows)}
        if isinstance(self.extractor, Wav2Vec2FeatureExtractor):
            padded = np.zeros((len(clips), max(lengths := list(map(len, clips)))), np.int16)
            for line, clip in zip(padded, clips, strict=True):
                line[: len(clip)] = clip
            tensors = {"waves": torch.from_numpy(padded), "gains": torch.from_numpy(gains)}
            return batch | tensors | {"samples": lengths, "normalise": self.extractor.do_normalize}
        waves = [clip * gain for clip, gain in zip(clips, gains, strict=True)]
        return batch | {
            "inputs": dict(self.extractor(waves, sampling_rate=self.rate, return_tensors="pt"))
        }

    def save(self, folder: Path) -> None:
        self.extractor.save_pretrained(folder)

    def describe(self, train: Rows) -> tuple[dict[str, Any], list[str]]:
        seconds = np.array([len(samples) for samples in train.lists("samples")]) / self.rate
        spread = np.quantile(seconds, [0, 0.5, 1]).round(2).tolist()
        facts = {"seconds": dict(zip(("least", "median", "most"), spread, strict=True))}
        long = int((seconds > self.length / self.rate).sum())
        warning = f"{long:,} training recordings are cut to preprocessor.seconds."
        return facts, [warning] if long else []


def model_inputs(batch: dict[str, Any]) -> dict[str, Tensor]:
    """What the model's extractor would give, made on the device."""
    if "inputs" in batch:
        return batch["inputs"]
    values = batch["waves"] * batch["gains"][:, None]
    lengths = torch.tensor(batch["samples"], device=values.device)[:, None]
    real = torch.arange(values.shape[1], device=values.device) < lengths
    if batch["normalise"]:
        values = (values - values.sum(1, keepdim=True) / lengths) * real
        values /= (values.square().sum(1, keepdim=True) / lengths + 1e-7).sqrt()
    return {"input_values": values, "attention_mask": real}


class AudioClassification(Supervised):
    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        return model(outputs=self.target.width)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        logits = self.model(model_inputs(batch), batch.get("samples")).float()
        owners = batch["owners"]
        if len(owners) == batch["rows"]:
            return logits
        sums = logits.new_zeros(batch["rows"], logits.shape[1]).index_add(0, owners, logits)
        return sums / owners.bincount()[:, None]

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Tensor]:
        waves = list(torch.randn(rows, preprocessor.rate * length // 20).numpy())
        inputs = preprocessor.extractor(waves, sampling_rate=preprocessor.rate, return_tensors="pt")
        return {name: values for name, values in inputs.items() if name != "attention_mask"}
