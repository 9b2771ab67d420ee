"""Predicts the next token of plain text, of responses to prompts, or of an assistant's turns."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
from torch import Tensor, nn

from ..engine import Columns, Outputs, Reader, Request, Rows, Stats, UserError, text
from .base import Task

#: A row's tokens, and a mask of those that are learnt.
MarkedTokens = tuple[list[int], np.ndarray]


class CausalPreprocessor(text.Tokenizing):
    """A prompt goes through the tokenizer's chat template. Without one, it ends in a line break."""

    optional_roles = ("text", "prompt", "response", "messages")
    answer_roles = ("response",)
    encode_batch_size = 1024

    def __init__(self, name: Path, max_length: int) -> None:
        super().__init__(name, max_length)
        if self.tokenizer.eos_token is None:
            raise UserError(f"model.name: {name} has no end-of-text token, so it cannot generate.")
        adds_start = self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id
        self.start = self.tokenizer.bos_token if adds_start else ""

    def readers(self) -> dict[str, Reader]:
        return text.passage_readers(self.max_length)

    def adjust_request(self, request: Request) -> Request:
        return text.chat_request(request)

    def survey(self, rows: pa.Table) -> Stats:
        form = next((form for form in text.FORMS if set(form) <= set(rows.column_names)), None)
        if form is None:
            raise UserError(
                "causal_lm needs a text column, prompt and response columns, or a messages column. "
                "Name them, as in data.columns.prompt=question data.columns.response=answer."
            )
        if "messages" in form and not self.tokenizer.chat_template:
            raise UserError("Messages need a tokenizer with a chat template. Change model.name.")
        return super().survey(rows) | {"inputs": sorted(form), "start": self.start}

    def format_row(self, row: dict[str, str], predicting: bool) -> list[text.Piece]:
        """Returns a row's text in pieces, each marked by whether it is learnt."""
        form = self.stats["inputs"]
        end = "" if predicting else self.tokenizer.eos_token
        if missing := [role for role in form if row.get(role, "") is None]:
            raise ValueError(f"missing {missing[0]}")
        if "text" in form:
            return [text.Piece(self.start + row["text"] + end, True)]
        if "messages" in form and not text.turns_in(row["messages"]):
            raise ValueError("messages must be a list of turns, each with a role and content")
        prompt, response = row.get("messages") or row["prompt"], row.get("response")
        chat = text.read_chat(prompt, None if "messages" in form else response)
        if self.tokenizer.chat_template:
            return text.split_chat(self.tokenizer, chat, predicting)
        if chat.tools or any("tool_calls" in turn for turn in chat.messages):
            raise ValueError("tools need a chat template: choose another model.name")
        turns = [turn["content"] for turn in chat.messages]
        answer = turns.pop() + end if response else ""
        context = "".join(turn if turn.endswith("\n") else f"{turn}\n" for turn in turns)
        return [text.Piece(self.start + context, False), text.Piece(answer, True)]

    def tokenize(
        self, rows: pa.Table, predicting: bool
    ) -> tuple[list[MarkedTokens], list[str | None]]:
        """Returns each row's tokens, and the reason where a row cannot be used."""
        documents: list[list[text.Piece]] = []
        reasons: list[str | None] = [None] * len(rows)
        for number, row in enumerate(rows.to_pylist()):
            documents.append([])
            try:
                documents[-1] = self.format_row(row, predicting)
            except (ValueError, KeyError, TypeError, AttributeError, jinja2.TemplateError) as error:
                prefix = "" if type(error) is ValueError else "the chat template cannot render it: "
                reasons[number] = f"{prefix}{error}"
        kept = slice(-self.max_characters, None) if predicting else slice(self.max_characters)
        as_one = bool(self.tokenizer.chat_template)
        return list(text.marked_tokens(self.tokenizer, documents, kept, as_one)), reasons

    def encode(self, rows: pa.Table) -> Columns:
        """Keeps the start of a long row. `targets` lists the positions of the learnt tokens."""
        documents, reasons = self.tokenize(rows, predicting=False)
        sequences, targets = [], []
        for number, (tokens, is_learnt) in enumerate(documents):
            sequences.append(tokens[: self.max_length] or [0])
            # The first token cannot be learnt, since nothing comes before it.
            targets.append(np.flatnonzero(is_learnt[1 : self.max_length]).astype(np.int32) + 1)
            if not len(targets[-1]) and not reasons[number]:
                cause = "it has no answer"
                if len(tokens) > self.max_length:
                    cause = "the prompt fills preprocessor.max_length"
                reasons[number] = f"nothing to learn: {cause}"
        return {
            "input_ids": text.list_column(sequences),
            "targets": text.list_column(targets),
            "loss_terms": np.array(list(map(len, targets))),
            "truncated": np.array([len(tokens) > self.max_length for tokens, _ in documents]),
            "reason": reasons,
        }

    def encode_for_prediction(self, rows: pa.Table) -> Columns:
        """Keeps the end of a long prompt."""
        documents, reasons = self.tokenize(rows, predicting=True)
        sequences = [tokens[-self.max_length :] for tokens, _ in documents]
        pairs = zip(sequences, reasons, strict=True)
        return {
            "input_ids": text.list_column([tokens or [0] for tokens in sequences]),
            "truncated": np.array([len(tokens) > self.max_length for tokens, _ in documents]),
            "reason": [reason or (None if tokens else "no tokens") for tokens, reason in pairs],
        }

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        pairs = zip(rows.lists("input_ids"), rows.lists("targets"), strict=True)
        return [text.show_learnt(self.tokenizer, *pair) for pair in pairs]

    def collate(self, rows: Rows) -> Columns:
        sequences = rows.lists("input_ids")
        if rows.predicting:
            tokens, mask = text.pad(sequences, self.tokenizer.eos_token_id, left=True)
            return {"input_ids": tokens, "attention_mask": mask}
        batch = text.pack(input_ids=sequences)
        targets = text.packed_positions(batch, rows.lists("targets"))
        batch["labels"] = batch["input_ids"].flatten()[targets]
        batch["label_positions"] = targets - 1  # Each token is predicted from the one before it.
        return batch


class CausalLM(Task):
    has_onnx = False
    shown_rows = 3

    def __init__(self, max_new_tokens: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_new_tokens = max_new_tokens

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        return text.enable_packing(model(), self.stats)

    def step(self, batch: dict[str, Tensor]) -> Outputs:
        losses = self.model(batch)  # models/generative.py has the loss.
        return {"loss": losses.mean(), "losses": losses}

    def score(self, outputs: Outputs) -> dict[str, float]:
        return {"perplexity": text.perplexity(outputs["loss"])}

    def predict(self, batch: dict[str, Tensor]) -> Outputs:
        positions = getattr(self.model.text_config, "max_position_embeddings", math.inf)
        room = max(1, min(self.max_new_tokens, positions - batch["input_ids"].shape[1]))
        return {"prediction": self.model.generate(batch, max_new_tokens=room)}

    def example(self, preprocessor: text.Tokenizing, rows: int, length: int) -> dict[str, Tensor]:
        return preprocessor.example(rows, length)
