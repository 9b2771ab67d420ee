"""Mistakes that the user can put right. They are printed without a traceback."""

import difflib
import re
import shlex
from collections.abc import Collection, Iterable

from .secrets import hide


class UserError(Exception):
    """Its message names the cause, the place and the remedy."""

    def __str__(self) -> str:
        return hide(super().__str__())  # it may quote an address, and ends up in a job's log


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, quoted and shortened, for use inside a message."""
    items = list(items)
    shown = ", ".join(repr(str(item)[:60]) for item in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def setting(key: str, value: object) -> str:
    """`key=value` to paste into a shell. Neither the shell nor Hydra acts on what `value` holds."""
    if not isinstance(value, list):
        plain = re.fullmatch(r"[\w./-]+", str(value)) and value != "null"
        return shlex.quote(f"{key}={value if plain else _quoted(str(value))}")
    plain_items = all(re.fullmatch(r"[\w./-]+", item) for item in value)
    return shlex.quote(f"{key}=[{','.join(value if plain_items else map(_quoted, value))}]")


def escape_interpolation(text: str) -> str:
    """Keeps OmegaConf from resolving `${`. It reads backslashes as escapes only before that."""
    return re.sub(r"(\\*)(\$\{)", r"\1\1\\\2", text)


def _quoted(text: str) -> str:
    """Quotes text for Hydra, which reads backslashes as escapes only before a quote."""
    text = escape_interpolation(text)
    text = re.sub(r'(\\*)"', r'\1\1\\"', text)
    return '"' + re.sub(r"(\\+)\Z", r"\1\1", text) + '"'


def suggestion(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest choice, or lists them when none is near."""
    choices = sorted(choices)
    if match := nearest(word, choices):
        return f"Did you mean {prefix}{match}?"
    return f"Choose from: {listing(choices, 30)}."


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} is not known. {suggestion(str(value), choices)}")
