"""from usage import predict

predict([{"audio": "recording.wav"}])
"""

import numpy as np

from ...exports.runtime import Row, answers, load, row_by_row, run, settings
from ..waveforms import decode, evaluation_windows


@row_by_row
def predict(rows: list[Row]) -> list[Row]:
    return answers(np.stack([_logits(row["audio"]) for row in rows]))


def _logits(path: str) -> np.ndarray:
    """Returns the mean logits of the recording's windows."""
    rate = settings()["sampling_rate"]
    length = round(settings()["seconds"] * rate)
    clips = evaluation_windows(decode(path, rate), length, settings()["windows"])
    inputs = load("AutoFeatureExtractor")(clips, sampling_rate=rate, return_tensors="np")
    return run(inputs, "AutoModelForAudioClassification")["logits"].mean(0)
