"""Rewrites the command line into Hydra's grammar, so that it works as people type it.

Hydra rejects or alters ordinary values (`données`, `a,b`, `2024_01`), and demands a `+` on some
keys while forbidding it on others. Here, values are quoted and a `+` never matters.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

#: Keys whose values are text, even where they look like a number, a list or a sweep.
TEXT_KEYS = re.compile(
    r"(.*[._])?(path|dir|name|input|output|init_from|files_in|corrections|sheet|filter|separator|revision|config)"
    r"|data\.columns\.(?!ignore).*"
)
NAME_LISTS = (
    "data.column_names",
    "data.columns.ignore",
    "data.label_names",
    "preprocessor.categorical",
)


@dataclass
class Override:
    key: str
    value: str
    added: bool  # it was typed with a +
    is_group: bool
    choices: list[str]  # more than one in a sweep

    def __str__(self) -> str:
        return f"{'' if self.is_group else '++'}{self.key}={self.value}"


def parse(argument: str, configs: Path, multirun: bool) -> Override | None:
    """None for a flag, a deletion or one of Hydra's own settings, which all stay as they are."""
    key, equals, value = argument.lstrip("+").partition("=")
    if not equals or key.startswith(("-", "~", "hydra.", "hydra/")):
        return None
    is_group = (configs / key).is_dir()
    if value.startswith("[") and value.endswith("]") and not os.path.exists(value):
        if (key in NAME_LISTS or TEXT_KEYS.fullmatch(key)) and not re.search(
            r"[{'\"]|\],\[", value
        ):
            items = filter(None, map(str.strip, value[1:-1].split(",")))
            value = f"[{','.join(map(quoted, items))}]"
    elif (TEXT_KEYS.fullmatch(key) or key in NAME_LISTS) and not re.fullmatch(
        r"null|'.*'|\".*\"", value
    ):
        sweep = multirun and not os.path.exists(value)
        value = ",".join(map(quoted, value.split(",") if sweep else [value]))
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return Override(key, quoted(value), argument.startswith("+"), is_group, [value])
    discrete = parsed.is_discrete_sweep()
    choices = (
        list(parsed.sweep_string_iterator())
        if discrete
        else [value] * (1 + parsed.is_sweep_override())
    )
    return Override(key, value, argument.startswith("+"), is_group, choices)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def unquoted(value: str) -> str:
    return str(OverridesParser.create().parse_override(f"key={value}").value())
