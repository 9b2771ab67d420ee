"""Renders a conversation, and marks the text that a model should learn."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from .chat_forms import Chat, Message

#: Stands in for a turn's content, to show where the template puts it.
PLACEHOLDER = "\ue000turn\ue001"


class Piece(NamedTuple):
    text: str
    #: Whether its tokens carry loss.
    is_learnt: bool


class _Renderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat: Chat) -> None:
        self.tokenizer = tokenizer
        self.messages, self.tools = chat

    def __call__(self, messages: list[Message], as_prompt: bool = False) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tools=self.tools, tokenize=False, add_generation_prompt=as_prompt
        )

    def turn(self, number: int, whole: str) -> tuple[int, int]:
        """Returns where an assistant's turn lies in the whole text, with the tokens that end it."""
        earlier, later = self.messages[:number], self.messages[number + 1 :]
        if earlier:
            before, after = self(earlier, as_prompt=True), self(self.messages[: number + 1])
            if after.startswith(before) and whole.startswith(after):
                return len(before), len(after)
        # The template writes a turn otherwise once others follow it, as Phi-3's and Qwen3's do.
        stand_in = [*earlier, {"role": "assistant", "content": PLACEHOLDER}]
        head, found, tail = self(stand_in + later).partition(PLACEHOLDER)
        if not found:
            raise ValueError("the chat template leaves out an assistant's turn")
        start = _shared(head, whole)
        end = len(whole) - _shared(tail[::-1], whole[start:][::-1])
        closing = self(stand_in).partition(PLACEHOLDER)[2]
        if not whole.startswith(closing, end):  # It may end the whole text with a further token.
            closing = closing.removesuffix(self.tokenizer.eos_token) or closing
        if not whole.startswith(closing, end):
            closing = re.sub(r"[<\[][^>\]]*$", "", closing[: _shared(closing, whole[end:])])
        return start, end + len(closing)


def _shared(first: str, second: str) -> int:
    """Returns the length of the start that two texts have in common."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def split_chat(tokenizer: PreTrainedTokenizerBase, chat: Chat, predicting: bool) -> list[Piece]:
    """Cuts the chat template's text into pieces. Raises ValueError if the chat cannot be used.

    Each assistant's turn is learnt, unless its `weight` is 0. When `predicting`, the result is one
    prompt, which leaves out a final turn of the assistant's.
    """
    render, messages = _Renderer(tokenizer, chat), chat.messages
    if predicting:
        has_answer = len(messages) > 1 and messages[-1]["role"] == "assistant"
        return [Piece(render(messages[: len(messages) - has_answer], as_prompt=True), False)]
    whole = render(messages)
    pieces, done = [], 0
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        weight = float(message.get("weight", 1))
        if weight not in (0, 1):
            raise ValueError("a turn's weight is neither 0 nor 1")
        if not weight:
            continue
        if not message["content"].strip() and "tool_calls" not in message:
            raise ValueError("an assistant's turn is empty")
        start, end = render.turn(number, whole)
        start = max(start, done)
        functions = [call.get("function", {}) for call in message.get("tool_calls", [])]
        if not all(function.get("name", "") in whole[start:end] for function in functions):
            raise ValueError("the chat template drops tool calls: choose another model.name")
        pieces += [Piece(whole[done:start], False), Piece(whole[start:end], True)]
        done = end
    return [*pieces, Piece(whole[done:], False)]


def marked_tokens(
    tokenizer: PreTrainedTokenizerBase, documents: list[list[Piece]], kept: slice, as_one: bool
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yields each document's tokens, and a mask of those that are learnt.

    `kept` limits a text's characters. With `as_one`, the pieces are tokenized as one text, as
    `apply_chat_template` does. Otherwise each is tokenized alone, as a prompt is when predicting.
    """
    if not (as_one and tokenizer.is_fast):
        texts = [piece.text[kept] for document in documents for piece in document]
        encoded = iter(tokenizer(texts or [""], add_special_tokens=False)["input_ids"])
        for document in documents:
            parts = [next(encoded) for _ in document]
            mask = np.repeat([piece.is_learnt for piece in document], list(map(len, parts)))
            yield list(itertools.chain(*parts)), mask.astype(bool)
        return
    texts = ["".join(piece.text for piece in document)[kept] for document in documents]
    whole = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
    results = zip(documents, whole["input_ids"], whole["offset_mapping"], strict=True)
    for document, tokens, offsets in results:
        # A token belongs to the piece that holds its last character.
        piece_ends = np.cumsum([len(piece.text) for piece in document])
        numbers = np.searchsorted(piece_ends, [end for _, end in offsets])
        yield tokens, np.array([piece.is_learnt for piece in document], bool)[numbers]


def show_learnt(
    tokenizer: PreTrainedTokenizerBase, tokens: np.ndarray, targets: np.ndarray
) -> dict[str, object]:
    """Decodes a row for the data report. `targets` are the positions of its learnt tokens."""
    is_learnt = np.isin(np.arange(len(tokens)), targets)
    if len(tokens) > 1:  # Nothing comes before the first token, so it goes with the second.
        is_learnt[0] = is_learnt[1]
    starts = np.flatnonzero(np.diff(is_learnt, prepend=not is_learnt[0]))
    stretches = np.split(tokens, starts[1:])
    pieces = [
        (tokenizer.decode(stretch), bool(is_learnt[start]))
        for start, stretch in zip(starts, stretches, strict=True)
    ]
    learnt = [text for text, counts in pieces if counts]
    return {"text": tokenizer.decode(tokens), "learnt": learnt, "pieces": pieces}
