"""UserError, for mistakes that the user can fix, and helpers for wording its messages."""

import difflib
import re
import shlex
from collections.abc import Collection, Iterable

from .secrets import hide


class UserError(Exception):
    """A mistake that is printed without a traceback. Its message names cause, place and remedy."""

    def __str__(self) -> str:
        # The message may quote a URL with a password in it, and it ends up in the job's log.
        return hide(super().__str__())


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def listing(items: Iterable[object], most: int = 8) -> str:
    """Returns the first few items, quoted and shortened, for use inside a message."""
    items = list(items)
    shown = ", ".join(repr(str(item)[:60]) for item in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def setting(key: str, value: object) -> str:
    """Returns `key=value`, quoted so that both the shell and Hydra take the value literally."""
    if isinstance(value, list):
        items = value if all(map(_is_plain, value)) else map(_quoted, value)
        return shlex.quote(f"{key}=[{','.join(items)}]")
    if _is_plain(str(value)) and value != "null":
        return shlex.quote(f"{key}={value}")
    return shlex.quote(f"{key}={_quoted(str(value))}")


def _is_plain(text: str) -> bool:
    return bool(re.fullmatch(r"[\w./:-]+", text))


def escape_interpolation(text: str) -> str:
    """Escapes `${` for OmegaConf, which reads backslashes as escapes only right before `${`."""
    return re.sub(r"(\\*)(\$\{)", r"\1\1\\\2", text)


def _quoted(text: str) -> str:
    """Quotes text for Hydra, which reads backslashes as escapes only before a quote."""
    text = escape_interpolation(text)
    text = re.sub(r'(\\*)"', r'\1\1\\"', text)
    return '"' + re.sub(r"(\\+)\Z", r"\1\1", text) + '"'


def suggestion(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Returns a sentence that offers the nearest choice, or lists the choices if none is near."""
    choices = sorted(choices)
    if match := nearest(word, choices):
        return f"Did you mean {prefix}{match}?"
    return f"Choose from: {listing(choices, 30)}."


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} is not known. {suggestion(str(value), choices)}")
