"""from usage import predict

predict([{"text": "My card is <mask>."}])  # with the tokenizer's own mask token
"""

from ...exports.runtime import Row, load, run


def predict(rows: list[dict[str, str]]) -> list[Row]:
    tokenizer, texts = load("AutoTokenizer"), [row["text"].strip() for row in rows]
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="np")
    guesses = run(inputs, "AutoModelForMaskedLM")["logits"].argmax(2)
    return [
        {"prediction": [tokenizer.decode([token]).strip() for token in own[hidden].tolist()]}
        for own, hidden in zip(guesses, inputs["input_ids"] == tokenizer.mask_token_id, strict=True)
    ]
