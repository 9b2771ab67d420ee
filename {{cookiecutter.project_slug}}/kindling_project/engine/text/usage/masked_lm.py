"""from usage import predict

predict([{"text": "My card is <mask>."}])  # Use the tokenizer's own mask token.
"""

from ...exports.runtime import Row, load, row_by_row, run


@row_by_row
def predict(rows: list[dict[str, str]]) -> list[Row]:
    tokenizer = load("AutoTokenizer")
    texts = [row["text"].strip() for row in rows]
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="np")
    likeliest = run(inputs, "AutoModelForMaskedLM")["logits"].argmax(2)
    is_masked = inputs["input_ids"] == tokenizer.mask_token_id
    predictions = []
    for tokens, mask in zip(likeliest, is_masked, strict=True):
        words = [tokenizer.decode([token]).strip() for token in tokens[mask].tolist()]
        predictions.append({"prediction": words})
    return predictions
