"""from usage import predict

predict([{"text": ["Ada", "visited", "Paris"]}])  # a tag for each word, up to the model's length
"""

import numpy as np

from ...exports.runtime import Row, load, run, settings


def predict(rows: list[dict[str, list[str]]]) -> list[Row]:
    return [{"prediction": _tags(row["text"])} for row in rows]


def _tags(words: list[str]) -> list[str]:
    inputs = load("AutoTokenizer")(
        " ".join(words), return_offsets_mapping=True, return_tensors="np"
    )
    ends = np.maximum.accumulate(inputs.pop("offset_mapping")[0, :, 1])
    if len(ends) > settings()["max_length"]:
        raise ValueError(f"The text has over {settings()['max_length']} tokens. Split it.")
    starts = np.cumsum([0, *(len(word) + 1 for word in words)])[:-1]
    logits = run(inputs, "AutoModelForTokenClassification")["logits"][0]
    firsts = np.searchsorted(ends, starts, side="right").clip(max=len(ends) - 1)
    return [settings()["labels"][index] for index in logits[firsts].argmax(1)]
