"""from usage import predict

# Each word gets a tag. The text must fit within the model's maximum length.
predict([{"text": ["Ada", "visited", "Paris"]}])
"""

import numpy as np

from ...exports.runtime import Row, load, row_by_row, run, settings


@row_by_row
def predict(rows: list[dict[str, list[str]]]) -> list[Row]:
    return [{"prediction": _tags(row["text"])} for row in rows]


def _tags(words: list[str]) -> list[str]:
    tokenizer = load("AutoTokenizer")
    inputs = tokenizer(" ".join(words), return_offsets_mapping=True, return_tensors="np")
    token_ends = np.maximum.accumulate(inputs.pop("offset_mapping")[0, :, 1])
    if len(token_ends) > settings()["max_length"]:
        raise ValueError(f"The text has over {settings()['max_length']} tokens. Split it.")
    word_starts = np.cumsum([0, *(len(word) + 1 for word in words)])[:-1]
    logits = run(inputs, "AutoModelForTokenClassification")["logits"][0]
    first_tokens = np.searchsorted(token_ends, word_starts, side="right")
    first_tokens = first_tokens.clip(max=len(token_ends) - 1)
    return [settings()["labels"][index] for index in logits[first_tokens].argmax(1)]
