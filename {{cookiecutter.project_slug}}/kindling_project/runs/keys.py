"""Refuses config keys that nothing would read, and suggests the nearest that something would.

A section with a `_target_` takes that callable's arguments, so it can be checked only after the
slow imports. Every other key must stand in the primary config file, and is checked at once.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..errors import UserError, nearest, suggestion

#: Sections whose keys are the arguments of a callable, or a task's own roles.
OPEN = (
    "model",
    "task",
    "preprocessor",
    "loss",
    "optimizer",
    "scheduler",
    "trainer",
    "logger",
    "data.dataset",
    "data.columns",
)


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def within(key: str, sections: tuple[str, ...]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def check_key(key: str, known: set[str], place: str, lenient: bool = True) -> None:
    """Unless `lenient`, a near miss in an open section is refused too, without the slow imports."""
    if any(within(other, (key,)) for other in known):
        return
    if within(key, OPEN) and key not in OPEN:
        section, _, name = key.rpartition(".")
        siblings = [other.rpartition(".")[2] for other in known if other.startswith(f"{section}.")]
        if lenient or not (match := nearest(name, siblings, cutoff=0.8)):
            return
        raise UserError(
            f"Unknown key {key} {place}. Did you mean {section}.{match}? "
            f"If {name} is meant, write +{key}."
        )
    if key in OPEN:
        return
    sections = {other.partition(".")[0] for other in known}
    same_name = [other for other in sorted(known) if other.endswith(f".{key.rpartition('.')[2]}")]
    match = nearest(key, known | sections, 0.8) or next(iter(same_name), None)
    hint = f"Did you mean {match}?" if match else suggestion(key, known | sections)
    raise UserError(f"Unknown key {key} {place}. {hint}")


def check_kind(key: str, default: object, typed: str) -> None:
    """Refuses a word where a number or a switch belongs. A switch set to `no` would count as on."""
    word = re.fullmatch(r"[A-Za-z_]+", typed) and typed.lower() not in ("null", "auto", "inf")
    if isinstance(default, bool) and word and typed.lower() not in ("true", "false"):
        raise UserError(f"{key}={typed} must be true or false.")
    if word and (type(default) in (int, float) or key == "optimizer.lr"):
        raise UserError(f"{key}={typed} must be a number.")


def arguments(target: Callable[..., Any]) -> set[str] | None:
    """The names that a callable takes, through its base classes. None if it takes any."""
    names: set[str] = set()
    classes = getattr(target, "__mro__", ())
    for function in [c.__init__ for c in classes[:-1] if "__init__" in vars(c)] or [target]:
        parameters = inspect.signature(function).parameters.values()
        if function.__qualname__ == "Module.__init__":
            break
        names |= {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            return names - {"self"}
    return None


def check_arguments(section: str, config: Mapping[str, Any], target: Callable[..., Any]) -> None:
    if (names := arguments(target)) is not None:
        for key in config:
            if key not in names and not key.startswith("_"):
                hint = suggestion(key, names, f"{section}.")
                raise UserError(
                    f"Unknown key {section}.{key}: {target.__name__} has no such argument. {hint}"
                )
