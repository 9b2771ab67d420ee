"""Reads conversations in the forms of OpenAI, ShareGPT, Alpaca and TRL.

A row's `system` and `tools` columns are moved into its cell of messages or of a prompt. That cell
then has all that the chat template needs.
"""

import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from ..settings import ReadingSettings
from ..sources import cells
from ..sources.base import Request
from ..sources.cells import items, name_in, with_column
from ..sources.literals import parse_literal

#: A turn of a conversation, with its `role` and its `content`, and perhaps `tool_calls`.
Message = dict[str, Any]

#: The sets of columns that the data may have. The first that fits is used.
FORMS = (("messages",), ("prompt", "response"), ("text",))
#: The columns that stand in for a role, if the data has no other form.
USUAL_NAMES = {
    "messages": ("conversations", "conversation"),
    "prompt": ("instruction",),
    "response": ("completion", "output"),
}
ROLE_NAMES = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}
#: A cell holds a row's tools as a turn of this role.
TOOLS = "tool definitions"


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[object] | None


def chat_request(request: Request) -> Request:
    """Asks for verbatim text in any form. If the config names a form's column, only that form."""
    named = next((form for form in FORMS if request.required.keys() & form), None)
    others = {role for form in FORMS for role in form if named and role not in named}
    optional = {role: name for role, name in request.optional.items() if role not in others}
    verbatim = tuple(role for form in FORMS for role in form)
    return replace(request, optional=optional, verbatim_roles=verbatim, reshape=_reshape)


def preference_request(request: Request) -> Request:
    """Asks for `chosen` and `rejected`, and for the `prompt` unless they both start with it."""
    verbatim = ("prompt", "chosen", "rejected")
    return replace(request, verbatim_roles=verbatim, reshape=_reshape_pairs)


def _reshape_pairs(
    tables: Iterator[pa.Table], request: Request, settings: ReadingSettings
) -> Iterator[pa.Table]:
    columns = request.columns
    for table in tables:
        if columns.get("prompt") == "prompt" and not name_in(table, "prompt"):
            table = _with_alpaca_input(table, request)
            if found := name_in(table, "conversations", "instruction", "question", "messages"):
                table = table.rename_columns({found: "prompt"})
        for role in request.verbatim_roles:
            name = name_in(table, columns.get(role, ""))
            if name and cells.holds_records(table[name]):
                table = with_column(table, name, _without_nulls(table[name]))
        opening = name_in(table, columns.get("prompt", ""))
        yield _with_context(table, opening, request) if opening else table


def split_pair(prompt: str | None, chosen: str, rejected: str) -> tuple[str, str, str]:
    """Moves the turns or words that both answers start with into the prompt, if there is none.

    Two whole chats have their own prompt, even if the row has one too.
    """
    first, second = turns_in(chosen), turns_in(rejected)
    if first and second and (not prompt or _standard(first[0])["role"] != "assistant"):
        pairs = zip(first[:-1], second[:-1], strict=False)
        shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if shared:
            return (
                json.dumps(first[:shared]),
                json.dumps(first[shared:]),
                json.dumps(second[shared:]),
            )
    elif prompt:
        return prompt, chosen, rejected
    else:
        start = os.path.commonprefix([chosen + " ", rejected + " "])  # noqa: RUF071
        if words := re.match(r"(.*\S)\s", start, re.DOTALL):
            return words[1], chosen[len(words[1]) :], rejected[len(words[1]) :]
    raise ValueError("missing prompt: the two answers do not start alike")


def _reshape(
    tables: Iterator[pa.Table], request: Request, settings: ReadingSettings
) -> Iterator[pa.Table]:
    for table in tables:
        table = _with_alpaca_input(table, request)
        table = _with_usual_names(table, request)
        for role in ("messages", "prompt", "response"):
            name = name_in(table, request.columns.get(role, ""))
            if name and cells.holds_records(table[name]):
                table = with_column(table, name, _without_nulls(table[name]))
        opening = name_in(
            table, *(request.columns.get(role, "") for role in ("messages", "prompt"))
        )
        yield _with_context(table, opening, request) if opening else table


def _lacks_a_form(table: pa.Table, request: Request) -> bool:
    def has(role: str) -> bool:
        return role in request.columns and bool(name_in(table, request.columns[role]))

    return not any(all(map(has, form)) for form in FORMS)


def _with_usual_names(table: pa.Table, request: Request) -> pa.Table:
    if not _lacks_a_form(table, request):
        return table
    for role, names in USUAL_NAMES.items():
        is_wanted = request.columns.get(role) == role and not name_in(table, role)
        if is_wanted and (found := name_in(table, *names)):
            table = table.rename_columns({found: role})
    return table


def _with_alpaca_input(table: pa.Table, request: Request) -> pa.Table:
    """Adds a row's `input` to its `instruction`, if that is the prompt."""
    instruction, given = name_in(table, "instruction"), name_in(table, "input")
    named = {role: name_in(table, name) for role, name in request.columns.items()}
    is_implied = "prompt" in named and not named["prompt"] and _lacks_a_form(table, request)
    if not (instruction and given) or given in named.values():
        return table
    if named.get("prompt") != instruction and not is_implied:
        return table
    texts = (cells.as_text(table[name], trim=False).to_pylist() for name in (instruction, given))
    joined = ["\n\n".join(filter(None, pair)) for pair in zip(*texts, strict=True)]
    return with_column(table, instruction, pa.array(joined, pa.string())).drop_columns(given)


def _without_nulls(column: cells.Cells) -> pa.Array:
    """Parquet gives each record every key that any row has, with null for those that it lacks."""

    def cleaned(value: object) -> object:
        if isinstance(value, dict):
            return {key: cleaned(item) for key, item in value.items() if item is not None}
        return list(map(cleaned, value)) if isinstance(value, list) else value

    texts = [json.dumps(cleaned(v), default=str) if v else None for v in column.to_pylist()]
    return pa.array(texts, pa.string())


def _with_context(table: pa.Table, opening: str, request: Request) -> pa.Table:
    """Puts each row's system prompt, tools and Alpaca `history` before its cell `opening`."""
    context = {}
    for kind, names in {"system": (), "tools": ("functions",), "history": ()}.items():
        name = name_in(table, kind, *names)
        if not name or name in request.columns.values():
            continue
        column = _without_nulls(table[name]) if cells.holds_records(table[name]) else table[name]
        texts = cells.as_text(column, trim=False).to_pylist()
        # A column of this name that holds something else stays, and is reported as unused.
        if not any(texts) or any(_context_turns(**{kind: text}) for text in texts):
            context[kind] = texts
            table = table.drop_columns(name)
    if not context:
        return table
    texts = cells.as_text(table[opening], trim=False).to_pylist()
    for row, values in enumerate(zip(*context.values(), strict=True)):
        before = _context_turns(**dict(zip(context, values, strict=True)))
        if before and texts[row]:
            turns = turns_in(texts[row]) or [{"role": "user", "content": texts[row]}]
            if turns[0].get("role", turns[0].get("from")) == "system":
                before = [turn for turn in before if turn["role"] != "system"]
            texts[row] = json.dumps(before + turns, ensure_ascii=False)
    return with_column(table, opening, pa.array(texts, pa.string()))


def _context_turns(
    system: str | None = None, tools: str | None = None, history: str | None = None
) -> list[Message]:
    turns: list[Message] = []
    definitions = [parse_literal(item.strip()) for item in items(tools)]
    if definitions and all(isinstance(each, dict) for each in definitions):
        turns.append({"role": TOOLS, "content": definitions})
    if system:
        turns.append({"role": "system", "content": system})
    for pair in map(parse_literal, items(history)):
        if isinstance(pair, list) and len(pair) == 2:
            turns += [
                {"role": "user", "content": pair[0]},
                {"role": "assistant", "content": pair[1]},
            ]
    return turns


def turns_in(cell: str) -> list[Message] | None:
    """Returns the turns in a cell, or None if it holds anything else, such as plain text."""
    if cells.LIST_MARK not in cell and not (cell := cell.strip()).startswith(("[", "{")):
        return None
    turns: list[Any] = [parse_literal(item) for item in items(cell)]
    are_turns = all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns)
    return turns if turns and are_turns else None


def read_chat(prompt: str, response: str | None = None) -> Chat:
    """Reads a cell of messages, or a prompt and its response. Each may be plain text or turns.

    Given a response, the assistant's turns within the prompt are context, and are not learnt.
    """
    turns = turns_in(prompt) or [{"role": "user", "content": prompt}]
    if response:
        turns = [turn | {"weight": 0} for turn in turns]
        turns += turns_in(response) or [{"role": "assistant", "content": response}]
    tools = next((turn["content"] for turn in turns if turn.get("role") == TOOLS), None)
    if tools and any("from" in turn for turn in turns):  # ShareGPT lists only the functions.
        tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    return Chat([_standard(turn) for turn in turns if turn.get("role") != TOOLS], tools)


def _standard(turn: Message) -> Message:
    """Returns a turn in the form that transformers' chat templates take."""
    message = {key: value for key, value in turn.items() if value is not None}
    role = str(message.pop("from", None) or message["role"])
    content = message.pop("value", message.get("content", ""))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":
        role, content, calls = "assistant", "", parse_literal(content.strip())
        if not calls:
            raise ValueError("a function call is not JSON")
    message |= {"role": ROLE_NAMES.get(role.lower(), role.lower()), "content": _text(content)}
    if calls:
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message


def _text(content: object) -> str:
    if not isinstance(content, list):
        return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    parts = [part if isinstance(part, str) else part.get("text") for part in content]
    if None in parts:
        raise ValueError("a turn has a part that is not text")
    return "".join(parts)


def _call(call: Message) -> Message:
    """OpenAI stores a call's arguments as text, and templates take them as a dictionary."""
    if "function" not in call and "name" in call:
        call = {"type": "function", "function": call}
    function = call.get("function", {})
    if isinstance(arguments := function.get("arguments"), str):
        parsed = parse_literal(arguments.strip())
        if parsed is not None:
            call = call | {"function": function | {"arguments": parsed}}
    return call
