"""from usage import predict

predict([{"prompt": "Where is my card?"}])  # or "messages", or a "text" to continue
"""

from ...exports.runtime import Row, load, settings


def predict(rows: list[Row]) -> list[dict[str, str]]:
    return [{"prediction": _write(row)} for row in rows]


def _write(row: Row) -> str:
    tokenizer = load("AutoTokenizer")
    if "messages" in row or ("prompt" in row and tokenizer.chat_template):
        messages = row.get("messages") or [{"role": "user", "content": row["prompt"]}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    else:
        text = settings()["start"] + (f"{row['prompt']}\n" if "prompt" in row else row["text"])
    tokens = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    tokens = tokens[:, -settings()["max_length"] :]
    options = {"attention_mask": tokens >= 0, "max_new_tokens": settings()["max_new_tokens"]}
    written = load("AutoModelForCausalLM").generate(tokens, **options)
    return tokenizer.decode(written[0, tokens.shape[1] :], skip_special_tokens=True)
