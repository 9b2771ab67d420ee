"""from usage import predict

predict([{"audio": "recording.wav"}])
"""

from typing import Any

import numpy as np
import soundfile
import soxr

from .model import answers, load, run, settings


def predict(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return answers(np.stack([_logits(row["audio"]) for row in rows]))


def _logits(path: Any) -> np.ndarray:
    rate = settings()["sampling_rate"]
    channels, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    samples = soxr.resample(channels.mean(1), own_rate, rate)
    samples = np.pad(samples, (0, max(0, round(rate / 4) - len(samples))))
    length = round(settings()["seconds"] * rate)
    count = min(-(-len(samples) // length), settings()["windows"])
    shares = np.linspace(0, 1, count) if count > 1 else np.array([0.5])
    clips = [
        samples[start:][:length] for start in (shares * max(0, len(samples) - length)).astype(int)
    ]
    inputs = load("AutoFeatureExtractor")(clips, sampling_rate=rate, return_tensors="np")
    return run(inputs, "AutoModelForAudioClassification")["logits"].mean(0)
