"""Parses a list or a record that was saved as text by JSON, Python, NumPy or pandas."""

import ast
import json
import re
import warnings
from contextlib import suppress

TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.+-]+|\S""", re.DOTALL)
#: NumPy prints these before a value in parentheses.
WRAPPER = re.compile(r"array|(np|numpy)\.\w+")
CONSTANTS = {"nan": "None", "np.True_": "True", "np.False_": "False"}
#: Python's own parser needs too much memory for a longer text.
MAX_CHARACTERS = 1_000_000


def parse_literal(text: str) -> object:
    """Returns the list or dictionary that a text spells, or None if it spells neither.

    A tuple or a set counts as a list, if its first item is in quotes.
    """
    if not (text[:1] in "[{(" or text.startswith("array(")) or text[-1:] not in "]})":
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if len(text) > MAX_CHARACTERS or re.match(r"""[({](?!\s*['"\d])|\(\s*\d""", text):
        return None
    errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
    with suppress(*errors), warnings.catch_warnings(action="ignore"):  # It warns of odd escapes.
        value = ast.literal_eval(_as_python(text))
        if isinstance(value, set):
            return sorted(value, key=str)
        # NumPy prints "..." in place of the middle of a long array.
        if isinstance(value, dict) or (isinstance(value, list | tuple) and ... not in value):
            return list(value) if isinstance(value, tuple) else value
    return None


def _as_python(text: str) -> str:
    """Adds the commas that NumPy leaves out, and removes its type names."""
    tokens = TOKEN.findall(text)
    result: list[str] = []
    skipping = False
    for token, following in zip(tokens, [*tokens[1:], ""], strict=True):
        if (token, following) == ("dtype", "="):
            skipping = True
            result.pop()  # It is the comma before the argument.
        skipping = skipping and token != ")"
        if skipping or (following == "(" and WRAPPER.fullmatch(token)):
            continue
        if result and result[-1] not in "[{(,:" and token not in "]}),:":
            result.append(",")
        result.append(CONSTANTS.get(token, token))
    return "".join(result)
