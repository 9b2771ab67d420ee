"""from usage import predict

predict([{"query": "How do I return it?"}, {"passage": "Returns are free for 30 days."}])
"""

import numpy as np

from ...exports.runtime import Row, by_role, load, run, settings


def predict(rows: list[Row]) -> list[Row]:
    rows = list(map(by_role, rows))
    queries = _embed([row.get("query") or row.get("text") for row in rows], "query_prompt")
    passages = _embed([row.get("passage") for row in rows], "passage_prompt")
    return [
        {
            "prediction": query or passage,
            "score": query and passage and np.dot(query, passage).item(),
        }
        | ({} if query or passage else {"error": "no text"})
        for query, passage in zip(queries, passages, strict=True)
    ]


def _embed(cells: list[str | None], prompt: str) -> list[list[float] | None]:
    """Returns None for an empty cell."""
    stripped = [(cell or "").strip() for cell in cells]
    texts = [settings()[prompt] + text for text in stripped if text]
    if not texts:
        return [None] * len(cells)
    options = {"padding": True, "padding_side": "right", "truncation": True}
    inputs = load("AutoTokenizer")(texts, return_tensors="np", **options)
    states, mask = run(inputs, "AutoModel")["last_hidden_state"], inputs["attention_mask"]
    pooled = {
        "mean": (states * mask[..., None]).sum(1),
        "cls": states[:, 0],
        "lasttoken": states[np.arange(len(mask)), mask.sum(1) - 1],
    }[settings()["pooling"]]
    embeddings = iter((pooled / np.linalg.norm(pooled, axis=1, keepdims=True)).tolist())
    return [next(embeddings) if text else None for text in stripped]
