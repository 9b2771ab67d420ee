"""The base of the audio preprocessors. It decodes each file once, at the model's rate."""

from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa
import soundfile
import torch
import xxhash
from torch import Tensor
from transformers import AutoFeatureExtractor, Wav2Vec2FeatureExtractor

from ..errors import UserError
from ..preprocessing.hooks import Description
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Columns, Rows, Stats, list_column
from ..sources.base import Layout
from ..sources.folders import find_class_folders
from .waveforms import MIN_SECONDS, decode

SUFFIXES: tuple[str, ...] = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3")
SUFFIXES += (".aif", ".aiff", ".au", ".m4a", ".aac")


class Recordings(Preprocessor):
    """Reads the role `audio`. A subclass's `collate` cuts clips, and calls `batch_of_clips`.

    The cached column `samples` is int16, and `gain` turns each recording back into floats.
    """

    layouts: ClassVar[tuple[Layout, ...]] = (find_class_folders,)
    encode_batch_size = 16
    file_roles = {"audio": SUFFIXES}  # noqa: RUF012

    def __init__(self, name: Path, seconds: float, windows: int) -> None:
        try:
            self.extractor = AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"model.name: {name} has no feature extractor: {error}") from error
        if seconds < MIN_SECONDS or windows < 1:
            raise UserError(
                f"preprocessor.seconds must be {MIN_SECONDS} or more, and .windows 1 or more."
            )
        self.folder = name
        self.rate = self.extractor.sampling_rate
        self.seconds = seconds
        self.windows = windows

    @property
    def clip_length(self) -> int:
        """The number of samples in the longest clip that the model is given."""
        return round(self.seconds * self.rate)

    def survey(self, rows: pa.Table) -> Stats:
        return {"sampling_rate": self.rate}

    def encode(self, rows: pa.Table) -> Columns:
        recordings, gains, reasons = [], [], []
        for file in rows["audio"].to_pylist():
            try:
                samples, reason = decode(file["bytes"] or file["path"] or "", self.rate), None
            except (OSError, ValueError, soundfile.SoundFileError) as error:
                cause = getattr(error, "error_string", error)
                samples, reason = np.zeros(1), f"unreadable audio: {cause}"
            gain = float(np.abs(samples).max()) / 32767 or 1.0
            recordings.append((samples / gain).round().astype(np.int16))
            gains.append(gain)
            reasons.append(reason)
        keys = [xxhash.xxh3_64_intdigest(recording.data) for recording in recordings]
        return {
            "samples": list_column(recordings, np.int16),
            "gain": np.array(gains, np.float32),
            "key": np.array(keys, np.uint64),
            "reason": reasons,
        }

    def batch_of_clips(self, rows: Rows, clips: list[list[np.ndarray]]) -> Columns:
        """Makes a batch from each row's clips. `model_inputs` finishes it on the device.

        `clip_rows` says which row each clip belongs to, and `rows` is their number.
        """
        clip_rows = [row for row, row_clips in enumerate(clips) for _ in row_clips]
        flat = [clip for row_clips in clips for clip in row_clips]
        gains = rows.array("gain")[clip_rows]
        batch: Columns = {"clip_rows": torch.tensor(clip_rows), "rows": len(rows)}
        if not isinstance(self.extractor, Wav2Vec2FeatureExtractor):
            waves = [clip * gain for clip, gain in zip(flat, gains, strict=True)]
            inputs = self.extractor(waves, sampling_rate=self.rate, return_tensors="pt")
            return batch | {"inputs": dict(inputs)}
        # A model that reads waveforms gets them as int16, which halves the copying.
        lengths = list(map(len, flat))
        padded = np.zeros((len(flat), max(lengths)), np.int16)
        for row, clip in zip(padded, flat, strict=True):
            row[: len(clip)] = clip
        return batch | {
            "waves": torch.from_numpy(padded),
            "gains": torch.from_numpy(gains),
            "lengths": lengths,
            "normalise": self.extractor.do_normalize,
        }

    def count_truncated(self, rows: Rows) -> int:
        recordings = rows.lists("samples") if len(rows) else []
        return sum(len(samples) > self.windows * self.clip_length for samples in recordings)

    def save(self, folder: Path) -> None:
        self.extractor.save_pretrained(folder)

    def describe(self, train: Rows) -> Description:
        lengths = np.array([len(samples) for samples in train.lists("samples")])
        spread = np.quantile(lengths / self.rate, [0, 0.5, 1]).round(2).tolist()
        seconds = dict(zip(("least", "median", "most"), spread, strict=True))
        count = int((lengths > self.clip_length).sum())
        warning = f"{count:,} training recordings are cut to preprocessor.seconds."
        return {"seconds": seconds}, [warning] if count else []


def model_inputs(batch: Columns) -> dict[str, Tensor]:
    """Returns what the model's feature extractor would give for a batch."""
    if "inputs" in batch:
        return batch["inputs"]
    values = batch["waves"] * batch["gains"][:, None]
    lengths = torch.tensor(batch["lengths"], device=values.device)[:, None]
    real = torch.arange(values.shape[1], device=values.device) < lengths
    if batch["normalise"]:
        values = (values - values.sum(1, keepdim=True) / lengths) * real
        values /= (values.square().sum(1, keepdim=True) / lengths + 1e-7).sqrt()
    return {"input_values": values, "attention_mask": real}
