"""What the tasks of a language model share: the format of prompts, and generating answers."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
from torch import Tensor, nn, tensor

from ..engine import Columns, Outputs, Rows, UserError, text
from .base import Task

#: A row's tokens, and a mask of those that are learnt.
MarkedTokens = tuple[list[int], np.ndarray]
Row = dict[str, Any]


class PromptPreprocessor(text.Tokenizing):
    """A prompt goes through the tokenizer's chat template. Without one, it ends in a line break."""

    encode_batch_size = 1024

    def __init__(self, name: Path, max_length: int) -> None:
        super().__init__(name, max_length)
        if self.tokenizer.eos_token is None:
            raise UserError(f"model.name: {name} has no end-of-text token, so it cannot generate.")
        adds_start = self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id
        self.start = self.tokenizer.bos_token if adds_start else ""

    def format_row(self, row: Row, predicting: bool) -> list[text.Piece]:
        """Returns a row's text in pieces, each marked by whether it is learnt."""
        raise NotImplementedError

    def format_chat(self, prompt: str, response: str | None, predicting: bool) -> list[text.Piece]:
        """Takes plain texts, or cells of turns. Without a response, `prompt` is a whole chat."""
        chat = text.read_chat(prompt, response)
        if self.tokenizer.chat_template:
            return text.split_chat(self.tokenizer, chat, predicting)
        if chat.tools or any("tool_calls" in turn for turn in chat.messages):
            raise ValueError("tools need a chat template: choose another model.name")
        turns = [turn["content"] for turn in chat.messages]
        answer = turns.pop() + self.tokenizer.eos_token if response else ""
        context = "".join(turn if turn.endswith("\n") else f"{turn}\n" for turn in turns)
        return [text.Piece(self.start + context, False), text.Piece(answer, True)]

    def tokenize(
        self, rows: list[Row], predicting: bool
    ) -> tuple[list[MarkedTokens], list[str | None]]:
        """Returns each row's tokens, and the reason where a row cannot be used."""
        documents: list[list[text.Piece]] = []
        reasons: list[str | None] = [None] * len(rows)
        for number, row in enumerate(rows):
            documents.append([])
            try:
                documents[-1] = self.format_row(row, predicting)
            except (ValueError, KeyError, TypeError, AttributeError, jinja2.TemplateError) as error:
                prefix = "" if type(error) is ValueError else "the chat template cannot render it: "
                reasons[number] = f"{prefix}{error}"
        kept = slice(-self.max_characters, None) if predicting else slice(self.max_characters)
        as_one = bool(self.tokenizer.chat_template)
        return list(text.marked_tokens(self.tokenizer, documents, kept, as_one)), reasons

    def encode_for_prediction(self, rows: pa.Table) -> Columns:
        """Keeps the end of a long prompt. A row's id seeds its sampling."""
        documents, reasons = self.tokenize(rows.to_pylist(), predicting=True)
        sequences = [tokens[-self.max_length :] for tokens, _ in documents]
        pairs = zip(sequences, reasons, strict=True)
        return {
            "input_ids": text.list_column([tokens or [0] for tokens in sequences]),
            "truncated": np.array([len(tokens) > self.max_length for tokens, _ in documents]),
            "seed": text.hash_texts(rows["row"]).view(np.int64),
            "reason": [reason or (None if tokens else "no tokens") for tokens, reason in pairs],
        }

    def collate_prompts(self, prompts: list[np.ndarray], seeds: np.ndarray) -> Columns:
        tokens, mask = text.pad(prompts, self.tokenizer.eos_token_id, left=True)
        return {"input_ids": tokens, "attention_mask": mask, "seeds": tensor(seeds)}

    def collate_labels(self, sequences: list[np.ndarray], targets: list[np.ndarray]) -> Columns:
        """Packs sequences. `targets` lists the positions of each one's learnt tokens."""
        batch = text.pack(input_ids=sequences)
        places = text.packed_positions(batch, targets)
        batch["labels"] = batch["input_ids"].flatten()[places]
        batch["label_positions"] = places - 1  # Each token is predicted from the one before it.
        return batch

    def show(self, source: pa.Table, rows: Rows) -> list[dict[str, object]]:
        pairs = zip(rows.lists("input_ids"), rows.lists("targets"), strict=True)
        return [text.show_learnt(self.tokenizer, *pair) for pair in pairs]


class Generating(Task):
    has_onnx = False
    shown_rows = 2
    compared_rows = 3

    def __init__(
        self,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.max_new_tokens = max_new_tokens
        self.sampling = text.Sampling(temperature, top_p, top_k)

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        return text.enable_packing(model(), self.stats)

    def predict(self, batch: dict[str, Tensor]) -> Outputs:
        positions = getattr(self.model.text_config, "max_position_embeddings", math.inf)
        room = max(1, min(self.max_new_tokens, positions - batch["input_ids"].shape[1]))
        return {"prediction": self.model.generate(batch, self.sampling, max_new_tokens=room)}

    def example(self, preprocessor: text.Tokenizing, rows: int, length: int) -> dict[str, Tensor]:
        return preprocessor.example(rows, length)
