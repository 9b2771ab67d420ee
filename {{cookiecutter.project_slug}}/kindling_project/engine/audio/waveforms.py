"""Decodes a recording, and chooses its windows for evaluation.

export.py copies this file beside a model, so it imports nothing from the project.
"""

import io
from pathlib import Path

import numpy as np
import soundfile
import soxr

#: A shorter recording is padded with silence, since a model needs a few frames.
MIN_SECONDS = 0.25
MAX_SECONDS = 2 * 3600


def decode(file: bytes | str | Path, rate: int) -> np.ndarray:
    """Returns float32 samples of one channel. Raises OSError, ValueError or SoundFileError."""
    source = io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb")  # noqa: SIM115
    with source, soundfile.SoundFile(source) as sound:
        if not 0 < sound.frames <= MAX_SECONDS * sound.samplerate:
            raise ValueError(f"it is empty, or over the limit of {MAX_SECONDS // 3600} hours")
        blocks = sound.blocks(1 << 20, dtype="float32", always_2d=True)
        samples = np.concatenate([block.mean(1) for block in blocks])
        samples = np.nan_to_num(samples, copy=False, posinf=0, neginf=0)
        if sound.samplerate != rate:
            samples = soxr.resample(samples, sound.samplerate, rate)
    return np.pad(samples, (0, max(0, round(MIN_SECONDS * rate) - len(samples))))


def evaluation_windows(samples: np.ndarray, length: int, most: int) -> list[np.ndarray]:
    """Returns up to `most` windows that are spread evenly. A single one lies in the middle."""
    count = min(-(-len(samples) // length), most)
    places = np.linspace(0, 1, count) if count > 1 else np.array([0.5])
    starts = (places * max(0, len(samples) - length)).astype(int)
    return [samples[start : start + length] for start in starts]


def pieces_at_pauses(samples: np.ndarray, length: int) -> list[np.ndarray]:
    """Cuts a recording into pieces of up to `length`, each at the quietest place near its end."""
    pieces = []
    frame = max(1, length // 150)
    while len(samples) > length:
        start = length - 50 * frame
        # The last piece must not be so short that a model gets no frames.
        count = max(1, min(50, (len(samples) - start) // frame - 15))
        frames = samples[start : start + count * frame].astype(np.float32).reshape(count, frame)
        cut = start + int(np.square(frames).sum(1).argmin()) * frame + frame // 2
        pieces.append(samples[:cut])
        samples = samples[cut:]
    return [*pieces, samples]
