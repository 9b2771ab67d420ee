"""from usage import predict

predict([{"audio": "recording.wav"}])
"""

import numpy as np

from ...exports.runtime import Row, load, row_by_row, run, settings
from ..waveforms import decode, pieces_at_pauses


@row_by_row
def predict(rows: list[Row]) -> list[Row]:
    rate, results = settings()["sampling_rate"], []
    for row in rows:
        pieces = pieces_at_pauses(decode(row["audio"], rate), round(settings()["seconds"] * rate))
        results.append({"prediction": " ".join(filter(None, map(_transcribe, pieces)))})
    return results


def _transcribe(samples: np.ndarray) -> str:
    rate, tokenizer = settings()["sampling_rate"], load("AutoTokenizer")
    inputs = load("AutoFeatureExtractor")(samples, sampling_rate=rate, return_tensors="pt")
    if not settings()["is_whisper"]:
        return tokenizer.decode(run(inputs, "AutoModelForCTC")["logits"][0].argmax(1)).strip()
    model = load("AutoModelForSpeechSeq2Seq")
    limit = min(model.config.max_target_positions - 4, 16 + round(40 * len(samples) / rate))
    [tokens] = model.generate(inputs["input_features"], max_length=limit)
    return tokenizer.decode(tokens[:limit], skip_special_tokens=True).strip()
