"""Splits a conversation into the text that a model should learn and the text that it only reads."""

import json
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ..sources.cells import items

#: A turn of a conversation, with its `role` and its `content`.
Message = dict[str, str]


class Piece(NamedTuple):
    text: str
    #: Whether its tokens carry loss.
    is_learnt: bool


def read_messages(cell: str) -> list[Message]:
    return [json.loads(item) for item in items(cell)]


def split_chat(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], predicting: bool
) -> list[Piece]:
    """Renders the messages with the tokenizer's chat template. The assistant's turns are learnt.

    A turn's text is what it adds to the rendering of the turns before it. When `predicting`, the
    result is one prompt, which leaves out a final turn of the assistant's.
    """

    def render(count: int, as_prompt: bool = False) -> str:
        options = {"tokenize": False, "add_generation_prompt": as_prompt}
        return tokenizer.apply_chat_template(messages[:count], **options)

    answers = [n for n, message in enumerate(messages) if message["role"] == "assistant" and n > 0]
    if predicting:
        last = len(messages) - 1
        count = last if last in answers else len(messages)
        return [Piece(render(count, as_prompt=True), False)]
    pieces: list[Piece] = []
    done = ""
    for number in answers:
        before = render(number, as_prompt=True)
        after = render(number + 1)
        if not after.startswith(before):
            raise ValueError("the chat template does not continue its own prompt")
        if not before.startswith(done):
            # The template rewrites earlier turns, so those can only be context.
            pieces, done = [], ""
        pieces += [Piece(before[len(done) :], False), Piece(after[len(before) :], True)]
        done = after
    return pieces
