"""Next-token prediction on plain text, on responses to prompts, or on the assistant's turns."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
from torch import Tensor, nn

from ..engine.errors import UserError
from ..engine.preprocessing.preprocessor import Stats
from ..engine.preprocessing.rows import Rows, list_column
from ..engine.sources.base import Reader
from ..engine.sources.cells import items
from ..engine.text import tokenizing
from ..engine.text.packing import pack, packed_positions, try_packing
from ..engine.text.padding import pad
from ..engine.text.passages import passage_readers
from .base import Outputs, Task
from .metrics import perplexity

#: A stretch of text, and whether the model is to learn it.
Piece = tuple[str, bool]
FORMS = ({"messages"}, {"prompt", "response"}, {"text"})


class CausalPreprocessor(tokenizing.Tokenizing):
    """Prompts go through the tokenizer's chat template if it has one, else end in a line break."""

    optional_roles = ("text", "prompt", "response", "messages")
    answer_roles = ("response",)
    encode_batch_size = 1024

    def __init__(self, name: Path, max_length: int) -> None:
        super().__init__(name, max_length)
        if self.tokenizer.eos_token is None:
            raise UserError(f"model.name: {name} has no end-of-text token, so it cannot write.")
        start = self.tokenizer.bos_token
        adds_start = self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id
        self.start = start if adds_start else ""

    def readers(self) -> dict[str, Reader]:
        return {} if self.predicting else passage_readers(self.max_length)

    def survey(self, rows: pa.Table) -> Stats:
        form = next((form for form in FORMS if form <= set(rows.column_names)), None)
        if form is None:
            raise UserError(
                "causal_lm needs a text column, prompt and response columns, or a messages column. "
                "Name them, as in data.columns.prompt=question data.columns.response=answer."
            )
        if "messages" in form and not self.tokenizer.chat_template:
            raise UserError("Messages need a tokenizer with a chat template. Change model.name.")
        return super().survey(rows) | {"inputs": sorted(form), "start": self.start}

    def _pieces(self, row: dict[str, Any]) -> list[Piece]:
        form = self.stats["inputs"]
        end = "" if self.predicting else self.tokenizer.eos_token
        if missing := [role for role in form if row.get(role, "") is None]:
            raise ValueError(f"missing {missing[0]}")
        if "messages" in form:
            return self._chat([json.loads(item) for item in items(row["messages"])])
        if "text" in form:
            return [(self.start + row["text"] + end, True)]
        if not self.tokenizer.chat_template:
            return [
                (f"{self.start}{row['prompt']}\n", False),
                (row.get("response", "") + end, True),
            ]
        turns = zip(("user", "assistant"), (row["prompt"], row.get("response")), strict=True)
        return self._chat([{"role": role, "content": said} for role, said in turns if said])

    def _chat(self, messages: list[dict[str, Any]]) -> list[Piece]:
        """An answer is what it adds to the rendering of the turns before it."""

        def render(count: int, prompt: bool = False) -> str:
            options = {"tokenize": False, "add_generation_prompt": prompt}
            return self.tokenizer.apply_chat_template(messages[:count], **options)

        answers = [n for n, message in enumerate(messages) if message["role"] == "assistant" and n]
        if self.predicting:  # a final answer is the one to predict
            return [(render(len(messages) - (len(messages) - 1 in answers), prompt=True), False)]
        pieces, done = list[Piece](), ""
        for number in answers:
            before, after = render(number, prompt=True), render(number + 1)
            if not after.startswith(before):
                raise ValueError("the chat template does not continue its own prompt")
            if not before.startswith(done):  # it rewrites earlier turns, so they are only context
                pieces, done = [], ""
            pieces += [(before[len(done) :], False), (after[len(before) :], True)]
            done = after
        return pieces

    def encode(self, rows: pa.Table) -> dict[str, Any]:
        documents: list[list[Piece]] = []
        reasons: list[str | None] = [None] * len(rows)
        for number, row in enumerate(rows.to_pylist()):
            try:
                documents.append(self._pieces(row))
            except (ValueError, KeyError, TypeError, jinja2.TemplateError) as error:
                documents.append([])
                unreadable = f"messages need a role and content: {error}"
                reasons[number] = str(error) if type(error) is ValueError else unreadable
        most = 100 * self.max_length  # characters: far more than fit
        texts = [
            piece[-most:] if self.predicting else piece[:most] for d in documents for piece, _ in d
        ]
        encoded = iter(self.tokenizer([*texts, "a"], add_special_tokens=False)["input_ids"])
        kept = slice(-self.max_length, None) if self.predicting else slice(self.max_length)
        sequences, targets, cut = [], [], []
        for number, document in enumerate(documents):
            pairs = [(token, learnt) for _, learnt in document for token in next(encoded)]
            cut.append(len(pairs) > self.max_length)
            sequences.append([token for token, _ in pairs[kept]] or [0])
            targets.append(
                [place for place, (_, learnt) in enumerate(pairs[kept]) if learnt and place]
            )
            if not (pairs if self.predicting else targets[-1]):
                cause = (
                    "the prompt fills preprocessor.max_length" if cut[-1] else "it has no answer"
                )
                reasons[number] = reasons[number] or f"nothing to learn: {cause}"
        return {
            "input_ids": list_column(sequences),
            "targets": list_column(targets),
            "loss_terms": np.array(list(map(len, targets))),
            "truncated": np.array(cut),
            "reason": reasons,
        }

    def collate(self, rows: Rows) -> dict[str, Any]:
        if self.predicting:
            tokens, mask = pad(rows.lists("input_ids"), self.tokenizer.eos_token_id, left=True)
            return {"input_ids": tokens, "attention_mask": mask}
        batch = pack(input_ids=rows.lists("input_ids"))
        targets = packed_positions(batch, rows.lists("targets"))
        return batch | {
            "label_positions": targets - 1,
            "labels": batch["input_ids"].flatten()[targets],
        }


class CausalLM(Task):
    has_onnx, shown_rows = False, 3

    def __init__(self, max_new_tokens: int, **task: Any) -> None:
        super().__init__(**task)
        self.max_new_tokens = max_new_tokens

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        return try_packing(model(), self.stats)

    def step(self, batch: dict[str, Tensor]) -> Outputs:
        losses = self.model(batch)
        return {"loss": losses.mean(), "losses": losses}

    def score(self, outputs: Outputs) -> dict[str, Any]:
        return {"perplexity": perplexity(outputs["loss"])}

    def predict(self, batch: dict[str, Tensor]) -> Outputs:
        model: Any = self.model
        positions = getattr(model.text_config, "max_position_embeddings", math.inf)
        room = max(1, min(self.max_new_tokens, positions - batch["input_ids"].shape[1]))
        return {"prediction": model.generate(batch, max_new_tokens=room)}

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Tensor]:
        return preprocessor.example(rows, length)
