"""Direct preference optimization (DPO): makes chosen answers likelier than rejected ones.

The reference is the model before training. Its log-probabilities are computed once, so no second
model is held. prompts.py has the format of prompts, and generates the answers.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from ..engine import Columns, Outputs, Request, Rows, Stats, hub, text
from .prompts import Generating, PromptPreprocessor, Row


class PreferencePreprocessor(PromptPreprocessor):
    roles = ("chosen", "rejected")
    optional_roles = ("prompt",)
    answer_roles = ("chosen", "rejected")

    def adjust_request(self, request: Request) -> Request:
        if request.predicting:
            request.required = {"prompt": request.required.get("prompt", "prompt")}
        return text.preference_request(request)

    def survey(self, rows: pa.Table) -> Stats:
        # Plain texts whose prompt is their shared start are continued, with no chat template.
        is_plain = "prompt" not in rows.column_names and not text.turns_in(str(rows["chosen"][0]))
        return super().survey(rows) | {"start": self.start, "continues_text": is_plain}

    def format_row(self, row: Row, predicting: bool) -> list[text.Piece]:
        prompt, answer = row.get("prompt"), None
        if not predicting:
            prompt, chosen, rejected = text.split_pair(prompt, row["chosen"], row["rejected"])
            answer = chosen if row["side"] == "chosen" else rejected
        if prompt is None:
            raise ValueError("missing prompt")
        if not self.stats["continues_text"]:
            return self.format_chat(prompt, answer, predicting)
        ending = "" if answer is None else answer + self.tokenizer.eos_token
        return [text.Piece(self.start + prompt, False), text.Piece(ending, True)]

    def encode(self, rows: pa.Table) -> Columns:
        """A long pair loses the start of its prompt, down to half the room, and then its ends."""
        sides = [row | {"side": side} for row in rows.to_pylist() for side in self.roles]
        documents, reasons = self.tokenize(sides, predicting=False)
        sequences, targets, prompts, lengths = [], [], [], []
        for number in range(0, len(sides), 2):
            pair = documents[number : number + 2]
            start = min(int(is_learnt.argmax()) if len(tokens) else 0 for tokens, is_learnt in pair)
            lengths.append(max(len(tokens) for tokens, _ in pair))
            skip = max(0, min(lengths[-1] - self.max_length, start - self.max_length // 2))
            prompts.append(str(pair[0][0][:start]))
            for tokens, is_learnt in pair:
                sequences.append(tokens[skip:][: self.max_length] or [0])
                targets.append(np.flatnonzero(is_learnt[skip:][1 : self.max_length]) + 1)
            reasons[number] = reasons[number] or reasons[number + 1]
            if not reasons[number] and (sequences[-1] == sequences[-2] or not len(targets[-1])):
                reasons[number] = "nothing to learn: the answers are equal, up to max_length"
        pairs = [str(sequences[n : n + 2]) for n in range(0, len(sides), 2)]
        return {
            "input_ids": text.list_column(sequences[::2]),
            "targets": text.list_column(targets[::2]),
            "rejected_ids": text.list_column(sequences[1::2]),
            "rejected_targets": text.list_column(targets[1::2]),
            "key": text.hash_texts(pa.array(prompts)),  # Pairs with one prompt stay in one split.
            "pair": text.hash_texts(pa.array(pairs)),
            "length": np.array(lengths),
            "truncated": np.array(lengths) > self.max_length,
            "reason": reasons[::2],
        }

    def collate(self, rows: Rows) -> Columns:
        """Packs the chosen sequences, and then the rejected ones."""
        if rows.predicting:
            return self.collate_prompts(rows.lists("input_ids"), rows.array("seed"))
        sequences = rows.lists("input_ids") + rows.lists("rejected_ids")
        batch = self.collate_labels(
            sequences, rows.lists("targets") + rows.lists("rejected_targets")
        )
        return batch | {"row_hashes": rows.array("pair").tolist()}


class Preference(Generating):
    """`beta` says how strongly the model is held to the reference."""

    def __init__(self, beta: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.beta = beta
        hub.turn_off_dropout(self.model)  # The model would differ from the reference by chance.
        self.model.learning_rate /= 10  # This is the rate of `optimizer.lr=auto`.

    def precompute(self, batch: Columns) -> Tensor:
        """Returns the log-probabilities of each pair's two answers, as [pairs, 2]."""
        token_losses = self.model(batch)
        sequences = batch["segments"].flatten()[batch["label_positions"]]
        totals = token_losses.new_zeros(len(batch["starts"])).index_add(0, sequences, token_losses)
        return -totals.view(2, -1).T

    def step(self, batch: Columns) -> Outputs:
        rewards = self.beta * (self.precompute(batch) - self.precomputed(batch))
        margins = rewards[:, 0] - rewards[:, 1]
        losses = -functional.logsigmoid(margins)
        return {"loss": losses.mean(), "losses": losses, "margins": margins}

    def score(self, outputs: Outputs) -> dict[str, Tensor]:
        margins = outputs["margins"]
        return {"accuracy": torch.mean((margins > 0).double()), "margin": margins.mean()}
