"""Embeds texts, so that a query lies near its passage, or near the other texts of its label.

Each query must pick its own passage among all passages and negatives of the global batch. The
scores rank all passages of a split. models/text.py has the model.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..engine import Columns, Outputs, Request, Rows, Stats, UserError, text
from .base import Task

#: The roles that are embedded, each with its column of tokens.
TOKENS = {"query": "input_ids", "passage": "passage_ids", "negative": "negative_ids"}


class EmbeddingPreprocessor(text.Tokenizing):
    """Takes queries with passages and optional negatives, or texts with labels."""

    optional_roles = ("query", "passage", "negative", "text", "label")
    answer_roles = ("negative", "label")
    layouts = (text.find_squad,)

    def __init__(
        self,
        name: Path,
        max_length: int | None,
        query_prompt: str | None,
        passage_prompt: str | None,
    ) -> None:
        super().__init__(name, max_length or text.sentence_length(name))
        self.settings = text.sentence_settings(name)
        if query_prompt is not None:
            self.settings["query_prompt"] = query_prompt
        if passage_prompt is not None:
            self.settings["passage_prompt"] = passage_prompt

    def adjust_request(self, request: Request) -> Request:
        if request.predicting:  # Any one of these is enough.
            request.optional = {
                role: role for role in ("query", "passage", "text")
            } | request.columns
            request.required = {}
        return request

    def survey(self, rows: pa.Table) -> Stats:
        names = set(rows.column_names)
        if {"query", "passage"} <= names:
            inputs = [role for role in TOKENS if role in names]
        elif {"text", "label"} <= names:
            inputs = ["label", "text"]
        else:
            raise UserError(
                "text_embedding needs the columns query and passage, or text and label. Name "
                "them, as in data.columns.query=question data.columns.passage=answer."
            )
        return super().survey(rows) | {"inputs": inputs, **self.settings}

    def tokenize(self, cells: dict[str, pa.ChunkedArray]) -> Columns:
        """`keys` has a hash of each text's tokens, or 0 for an empty cell."""
        columns, keys, truncated = {}, [], []
        for role, column in cells.items():
            prompt = self.stats["query_prompt" if role == "query" else "passage_prompt"]
            distinct, places = np.unique(np.array(self.texts(column), object), return_inverse=True)
            texts = [prompt + each for each in distinct]
            encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length)
            tokens = [ids or [0] for ids in encoded["input_ids"]]
            hashes = text.hash_texts(pa.array(map(str, tokens))).view(np.int64)
            columns[TOKENS[role]] = text.list_column(tokens).take(places)
            keys.append(np.where(distinct == "", 0, hashes)[places])
            truncated.append(self.were_truncated(encoded)[places])
        return columns | {"keys": np.stack(keys, 1), "truncated": np.any(truncated, 0)}

    def encode(self, rows: pa.Table) -> Columns:
        """Rows of one `topic` have the same query, or the same label."""
        if "label" in self.stats["inputs"]:
            columns = self.tokenize({"query": rows["text"]})
            topics = text.hash_texts(pc.utf8_lower(rows["label"])).view(np.int64)
            is_whole = rows["label"].is_valid().to_numpy(False) & (columns["keys"][:, 0] != 0)
        else:
            columns = self.tokenize({role: rows[role] for role in self.stats["inputs"]})
            topics = columns["keys"][:, 0].copy()
            is_whole = columns["keys"][:, :2].all(1)
        reasons = [None if whole else "a cell is empty" for whole in is_whole]
        return columns | {"topic": topics, "reason": reasons}

    def encode_for_prediction(self, rows: pa.Table) -> Columns:
        if not {"query", "passage", "text"} & set(rows.column_names):
            raise UserError("The input needs a column named query, passage or text.")
        empty = pa.chunked_array([pa.nulls(len(rows), pa.string())])
        cells = dict(zip(rows.column_names, rows.columns, strict=True))
        query = pc.coalesce(cells.get("query", empty), cells.get("text", empty))
        columns = self.tokenize({"query": query, "passage": cells.get("passage", empty)})
        return columns | {"reason": [None if own.any() else "no text" for own in columns["keys"]]}

    def ties(self, rows: Rows) -> tuple[dict[str, np.ndarray], list[str]]:
        names = ["a text"] if "label" in self.stats["inputs"] else ["a query", "a passage"]
        columns = zip(names, rows.array("keys").T, strict=False)
        return {name: np.unique(keys, return_inverse=True)[1] for name, keys in columns}, []

    def collate(self, rows: Rows) -> Columns:
        """Packs all texts of the rows together, row by row."""
        columns = [rows.lists(name) for name in TOKENS.values() if name in rows.examples]
        keys = rows.array("keys")
        if rows.training_rows is not None and len(columns) == 1:
            partners = self.partners(rows, rows.training_rows)
            columns.append(partners.lists("input_ids"))
            keys = np.hstack([keys, partners.array("keys")])
        sequences = [tokens for row in zip(*columns, strict=True) for tokens in row]
        # A repeated text is embedded once. One token holds its place, so that shapes stay few.
        _, firsts, kinds = np.unique(keys.ravel(), return_index=True, return_inverse=True)
        originals = firsts[kinds]
        sequences = [own if originals[n] == n else own[:1] for n, own in enumerate(sequences)]
        batch = text.pack(input_ids=sequences)
        batch["originals"] = torch.tensor(originals)
        pooled = {"mean": slice(None), "cls": slice(1), "lasttoken": slice(-1, None)}
        positions = [np.arange(len(own))[pooled[self.stats["pooling"]]] for own in sequences]
        batch["label_positions"] = text.packed_positions(batch, positions)
        batch["keys"] = torch.tensor(keys)
        if not rows.predicting:
            batch["topics"] = torch.tensor(rows.array("topic"))
        return batch

    def partners(self, rows: Rows, training_rows: np.ndarray) -> Rows:
        """Draws a training text of the same label for each row, as its passage."""

        def by_topic() -> tuple[np.ndarray, np.ndarray]:
            topics = Rows(rows.examples, training_rows).array("topic")
            order = np.argsort(topics, kind="stable")
            return topics[order], training_rows[order]

        topics, members = rows.examples.remember(f"topics {len(training_rows)}", by_topic)
        first, end = (topics.searchsorted(rows.array("topic"), side) for side in ("left", "right"))
        drawn = first + (rows.random(1)[:, 0] * (end - first)).astype(int)
        return Rows(rows.examples, members[drawn])

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        shown = super().show(source, rows)
        for role in (role for role in ("passage", "negative") if TOKENS[role] in rows.examples):
            for example, tokens in zip(shown, rows.lists(TOKENS[role]), strict=True):
                example[role] = self.tokenizer.decode(tokens, skip_special_tokens=True)
        if "label" in self.stats["inputs"]:
            for example, label in zip(shown, source["label"].to_pylist(), strict=True):
                example["label"] = label
        return shown

    def save(self, folder: Path) -> None:
        super().save(folder)
        if (folder / "config.json").exists():  # An ONNX export has none.
            text.save_sentence_settings(folder, self.settings, self.max_length)


class TextEmbedding(Task):
    """The loss multiplies the cosine similarities by `scale`."""

    monitor = "ndcg"
    scores_before_training = True
    score_titles = (("ndcg", "nDCG at 10"), ("recall", "recall at 10"), ("mrr", "MRR at 10"))

    def __init__(self, scale: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale = scale

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        return text.enable_packing(model(), self.stats)

    def forward(self, batch: Columns) -> Tensor:
        """Returns embeddings of length 1, as [rows, texts, size]."""
        states = self.model(batch).float()
        owners = batch["segments"].flatten()[batch["label_positions"]]
        sums = states.new_zeros(len(batch["starts"]), states.shape[1]).index_add(0, owners, states)
        return functional.normalize(sums)[batch["originals"]].unflatten(0, batch["keys"].shape)

    def embed(self, batch: Columns) -> dict[str, Tensor]:
        return {"embeddings": self(batch), "keys": batch["keys"], "topics": batch["topics"]}

    def step(self, batch: Columns) -> Outputs:
        if not self.training:  # `compare_rows` computes the loss against the whole split.
            return self.embed(batch) | {"loss": torch.zeros(())}
        if batch["keys"].shape[1] == 1:
            raise UserError("Texts with labels cannot be streamed. Drop data.streaming=true.")
        whole = self.over_whole_batch(self.embed, batch)
        return {"loss": contrastive_loss(**whole, scale=self.scale)}

    def compare_rows(self, outputs: Outputs) -> Outputs:
        embeddings, keys, topics = (outputs[name] for name in ("embeddings", "keys", "topics"))
        with torch.autocast("cpu", enabled=False):
            ranks = text.rank_passages(embeddings, keys, topics, self.scale)
        return ranks | {"example": outputs["example"], "loss": ranks["losses"].mean().item()}

    def score(self, outputs: Outputs) -> dict[str, Tensor]:
        counted = outputs["has_relevant"]
        names = ("ndcg", "recall", "mrr")
        return {name: outputs[name][counted].double().mean().nan_to_num() for name in names}

    def predict(self, batch: Columns) -> Outputs:
        """A row with both texts gets the query's embedding, and their similarity as `score`."""
        queries, passages = self(batch).cpu().unbind(1)
        has_query, has_passage = (batch["keys"].cpu() != 0).unbind(1)
        scores = (queries * passages).sum(1).double().numpy()
        return {
            "prediction": torch.where(has_query[:, None], queries, passages),
            "score": pa.array(scores, mask=~(has_query & has_passage).numpy()),
        }

    def example(self, preprocessor: text.Tokenizing, rows: int, length: int) -> dict[str, Tensor]:
        return preprocessor.example(rows, length)

    def portable(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"last_hidden_state": self.model.network(**inputs).last_hidden_state}


@torch.autocast("cpu", enabled=False)  # Half precision would blur close similarities.
@torch.autocast("cuda", enabled=False)
def contrastive_loss(embeddings: Tensor, keys: Tensor, topics: Tensor, scale: float) -> Tensor:
    """A text is no negative of a query if it is that query, or any passage of the query's topic."""
    candidates = embeddings[:, 1:].transpose(0, 1).flatten(0, 1)  # The passages come first.
    candidate_keys = keys[:, 1:].T.flatten()
    is_passage_of = (keys[:, 1:2] == candidate_keys).float()
    is_excluded = (topics[:, None] == topics).float() @ is_passage_of > 0
    is_excluded |= (keys[:, :1] == candidate_keys) | (candidate_keys == 0)
    targets = torch.arange(len(keys), device=keys.device)
    is_excluded &= targets[:, None] != torch.arange(len(candidates), device=keys.device)
    logits = scale * embeddings[:, 0] @ candidates.T
    return functional.cross_entropy(logits.masked_fill(is_excluded, -torch.inf), targets)
