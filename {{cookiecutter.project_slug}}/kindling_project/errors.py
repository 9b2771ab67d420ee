"""Mistakes that the user can put right. They are printed without a traceback."""

import difflib
from collections.abc import Collection, Iterable


class UserError(Exception):
    """Its message names the cause, the place and the remedy."""


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, quoted and shortened, for use inside a message."""
    items = list(items)
    shown = ", ".join(repr(str(item)[:60]) for item in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def suggestion(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest choice, or lists them when none is near."""
    choices = sorted(choices)
    if match := nearest(word, choices):
        return f"Did you mean {prefix}{match}?"
    return f"Choose from: {listing(choices, 30)}."


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} is not known. {suggestion(str(value), choices)}")
