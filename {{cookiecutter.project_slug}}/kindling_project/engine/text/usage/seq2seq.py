"""from usage import predict

predict([{"prompt": "Where is my card?"}])
"""

from ...exports.runtime import load, row_by_row, settings


@row_by_row
def predict(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    tokenizer = load("AutoTokenizer")
    texts = [settings()["prefix"] + row["prompt"].strip() for row in rows]
    options = {"padding": True, "truncation": True, "return_token_type_ids": False}
    generated = load("AutoModelForSeq2SeqLM").generate(
        **tokenizer(texts, **options, return_tensors="pt"),
        max_new_tokens=settings()["max_new_tokens"],
        num_beams=settings()["beams"],
    )
    responses = tokenizer.batch_decode(generated, skip_special_tokens=True)
    return [{"prediction": response} for response in responses]
