"""Predicts the next token of plain text, of responses to prompts, or of an assistant's turns.

prompts.py has the format of prompts, and generates the answers.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..engine import Columns, Outputs, Reader, Request, Rows, Stats, UserError, text
from .prompts import Generating, PromptPreprocessor, Row


class CausalPreprocessor(PromptPreprocessor):
    """With `keep_whole`, a long chat is cut after an answer, and a long text is continued."""

    optional_roles = ("text", "prompt", "response", "messages")
    answer_roles = ("response",)

    def __init__(self, name: Path, max_length: int, keep_whole: bool = False) -> None:
        super().__init__(name, max_length)
        self.keep_whole = keep_whole

    def readers(self) -> dict[str, Reader]:
        return text.passage_readers(self.max_length)

    def adjust_request(self, request: Request) -> Request:
        if self.keep_whole and self.tokenizer.is_fast and not request.predicting:
            expand = text.ContinueTexts(self.tokenizer, str(self.folder), self.max_length)
            request = replace(request, expand=expand)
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

    def format_row(self, row: Row, predicting: bool) -> list[text.Piece]:
        form = self.stats["inputs"]
        if missing := [role for role in form if row.get(role, "") is None]:
            raise ValueError(f"missing {missing[0]}")
        if "text" in form:
            goes_on = predicting or text.is_continued(row["row"])
            end = "" if goes_on else self.tokenizer.eos_token
            return [text.Piece(self.start + row["text"] + end, True)]
        if "prompt" in form:
            return self.format_chat(row["prompt"], row.get("response"), predicting)
        if not text.turns_in(row["messages"]):
            raise ValueError("messages must be a list of turns, each with a role and content")
        return self.format_chat(row["messages"], None, predicting)

    def encode(self, rows: pa.Table) -> Columns:
        """Keeps the start of a long row. `targets` lists the positions of the learnt tokens."""
        documents, reasons = self.tokenize(rows.to_pylist(), predicting=False)
        sequences, targets = [], []
        for number, (tokens, is_learnt) in enumerate(documents):
            end, cause = self.max_length, "it has no answer"
            if len(tokens) > end:
                cause = "the prompt fills preprocessor.max_length"
            if is_learnt[1:end].any() and self.keep_whole and "text" not in self.stats["inputs"]:
                end = end if len(tokens) <= end else text.end_of_whole_turns(is_learnt, end)
                cause = "its first answer ends past preprocessor.max_length"
            sequences.append(tokens[:end] or [0])
            # The first token cannot be learnt, since nothing comes before it.
            targets.append(np.flatnonzero(is_learnt[1:end]).astype(np.int32) + 1)
            if not len(targets[-1]) and not reasons[number]:
                reasons[number] = f"nothing to learn: {cause}"
        lengths = np.array([len(tokens) for tokens, _ in documents])
        return {
            "input_ids": text.list_column(sequences),
            "targets": text.list_column(targets),
            "loss_terms": np.array(list(map(len, targets))),
            "length": lengths,
            "truncated": lengths > self.max_length,
            "whole_text": text.text_numbers(rows["row"].to_pylist()),
            "reason": reasons,
        }

    def ties(self, rows: Rows) -> tuple[dict[str, np.ndarray], list[str]]:
        numbers = rows.array("whole_text")
        own = np.where(numbers < 0, -1 - np.arange(len(rows)), numbers)
        ties = {"a text": np.unique(own, return_inverse=True)[1]}
        return ties if (numbers >= 0).any() else {}, []

    def collate(self, rows: Rows) -> Columns:
        sequences = rows.lists("input_ids")
        if rows.predicting:
            return self.collate_prompts(sequences, rows.array("seed"))
        targets = rows.lists("targets")
        batch = self.collate_labels(sequences, targets)
        if not rows.training:  # For `answer_pattern`, each row is cut before its last answer.
            starts = [own[np.diff(own, prepend=-1) > 1][-1] for own in targets]
            pairs = [np.split(*pair) for pair in zip(sequences, np.c_[starts], strict=True)]
            batch["prompts"] = self.collate_prompts([prompt for prompt, _ in pairs], rows.index)
            answers = [answer for _, answer in pairs]
            batch["answers"] = self.tokenizer.batch_decode(answers, skip_special_tokens=True)
        return batch


class CausalLM(Generating):
    """With an `answer_pattern`, the test also generates answers, and compares them by it."""

    def __init__(self, answer_pattern: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if answer_pattern and self.stats["inputs"] == ["text"]:
            raise UserError("task.answer_pattern needs prompts or chats, and this is plain text.")
        try:
            self.pattern = re.compile(answer_pattern, re.DOTALL) if answer_pattern else None
        except re.error as error:
            raise UserError(f"task.answer_pattern is no regular expression: {error}.") from error

    def step(self, batch: Columns) -> Outputs:
        losses = self.model(batch)  # models/generative.py has the loss.
        outputs = {"loss": losses.mean(), "losses": losses}
        if self.pattern and not self.training and self.trainer.testing:
            pairs = zip(self.predict(batch["prompts"])["prediction"], batch["answers"], strict=True)
            found = [(self.final_answer(ours), self.final_answer(true)) for ours, true in pairs]
            outputs["matches"] = [ours is not None and ours == true for ours, true in found]
        return outputs

    def final_answer(self, answer: str) -> str | None:
        """Returns the pattern's last match, without regard to case or to commas in numbers."""
        matches = self.pattern.findall(answer.strip()) if self.pattern else []
        return re.sub(r"(?<=\d),(?=\d{3})", "", str(matches[-1])).lower() if matches else None

    def score(self, outputs: Outputs) -> dict[str, float]:
        scores = {"perplexity": text.perplexity(outputs["loss"])}
        if "matches" in outputs:
            scores["exact_match"] = float(np.mean(outputs["matches"]))
        return scores
