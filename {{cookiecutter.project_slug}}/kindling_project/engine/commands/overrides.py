"""Rewrites the command line into Hydra's grammar, so that it works as people type it.

Hydra rejects or alters ordinary values (`données`, `a,b`, `2024_01`), and demands a `+` on some
keys while forbidding it on others. Here, values are quoted and a `+` never matters.
"""

import os
import re
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from ..runs.raw_config import CONFIGS
from ..secrets import MASK, masked

#: Keys whose values are text, even where they look like a number, a list or a sweep.
TEXT_KEYS = re.compile(
    r"data\.(columns|splits)\..*|(.*[._])?(path|dir|names?|input|output|init_from|files_in|corrections|"
    r"sheet|filter|separator|pattern|revision|config|categorical)"
)


@dataclass
class Override:
    key: str
    value: str
    #: Whether it was typed with a `+`.
    added: bool
    #: Whether the key is a config group, such as `experiment`.
    is_group: bool
    #: The values that it takes. There is more than one in a sweep.
    choices: list[str]

    def __str__(self) -> str:
        return f"{'' if self.is_group else '++'}{self.key}={self.value}"


def parse(argument: str, multirun: bool = False) -> Override | None:
    """Parses one argument. Returns None for a flag, a deletion or one of Hydra's own settings."""
    key, equals, value = argument.lstrip("+").partition("=")
    if not equals or key.startswith(("-", "~", "hydra.", "hydra/")):
        return None
    if TEXT_KEYS.fullmatch(key):
        value = _as_text(value, multirun)
    choices = [value]
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        value = quoted(value)
    else:
        if parsed.is_discrete_sweep():
            choices = list(parsed.sweep_string_iterator())
        elif parsed.is_sweep_override():  # An interval gets two choices, to count as a sweep.
            choices = [value, value]
    return Override(key, value, argument.startswith("+"), (CONFIGS / key).is_dir(), choices)


def _as_text(value: str, multirun: bool) -> str:
    """Quotes a value, or each item of a list or a sweep, unless it has quotes or a structure."""
    if re.fullmatch(r"null|'.*'|\".*\"", value):
        return value
    if os.path.exists(value):
        return quoted(value)
    if not (value.startswith("[") and value.endswith("]")):
        return ",".join(map(quoted, value.split(",") if multirun else [value]))
    if re.search(r"[{'\"]|\],\[", value):
        return value
    items = filter(None, map(str.strip, value[1:-1].split(",")))
    return f"[{','.join(map(quoted, items))}]"


def without_secrets(argument: str) -> str:
    """Returns a command-line argument with any secret masked, so that it can be shown or stored."""
    key, equals, value = argument.partition("=")
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}").value()
    except HydraException:
        parsed = value
    plain = parsed if isinstance(parsed, dict | list | str) else value
    has_secret = equals and masked(key.lstrip("+"), plain) != plain
    return f"{key}={MASK}" if has_secret else argument


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def unquoted(value: str) -> str:
    return str(OverridesParser.create().parse_override(f"key={value}").value())
