"""from usage import predict

# In place of a "prompt", a row may have "messages" and "tools", or a "text" to continue.
predict([{"prompt": "Where is my card?"}])
"""

from ...exports.runtime import Row, load, row_by_row, settings


@row_by_row
def predict(rows: list[Row]) -> list[dict[str, str]]:
    return [{"prediction": generate(row)} for row in rows]


def generate(row: Row) -> str:
    tokenizer = load("AutoTokenizer")
    if "messages" in row or ("prompt" in row and tokenizer.chat_template):
        messages = row.get("messages") or [{"role": "user", "content": row["prompt"]}]
        text = tokenizer.apply_chat_template(
            messages, tools=row.get("tools"), tokenize=False, add_generation_prompt=True
        )
    elif "prompt" in row:
        text = settings()["start"] + row["prompt"].removesuffix("\n") + "\n"
    else:
        text = settings()["start"] + row["text"]
    tokens = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    tokens = tokens[:, -settings()["max_length"] :]
    options = {"attention_mask": tokens >= 0, "max_new_tokens": settings()["max_new_tokens"]}
    generated = load("AutoModelForCausalLM").generate(tokens, **options)
    return tokenizer.decode(generated[0, tokens.shape[1] :], skip_special_tokens=True)
