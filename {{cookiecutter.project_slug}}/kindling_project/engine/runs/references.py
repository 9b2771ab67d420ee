"""How a run stores its config without secrets, and gets the real values back.

A value that came from `${oc.env:NAME}` is stored as that reference, and read from the environment
again when the run is opened. A literal secret is masked, and must then be given again. run.json
lists the keys of both kinds, so any other text that looks like them stays as it is.
"""

import hashlib
import os
import re
from collections.abc import Callable, Collection
from typing import Any

from lightning_utilities import apply_to_collection
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from ..errors import UserError
from ..secrets import MASK, is_secret, masked
from .raw_config import FREE_KEYS, MACHINE_KEYS, RawConfig, flatten, within

REFERENCE = re.compile(r"\$\{oc\.env:([^}]+)\}")


def find_references(composed: DictConfig, resolved: RawConfig) -> RawConfig:
    """The values that read the environment, by dotted key, with only that left unresolved."""

    def keep(name: str, *default: Any) -> Any:
        return f"${{oc.env:{name}}}" if name in os.environ else oc.env(name, *default)

    references = {}
    OmegaConf.register_new_resolver("oc.env", keep, replace=True)
    try:
        for key, value in flatten(resolved):
            unresolved = _select(composed, key)
            if unresolved != value and _substitute(unresolved, os.environ.get) == value:
                references[key] = unresolved
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
    return {key: value for key, value in references.items() if not within(key, MACHINE_KEYS)}


def _select(composed: DictConfig, key: str) -> Any:
    try:
        value = OmegaConf.select(composed, key)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException:  # another resolver needs the variable's real value
        return None


def _substitute(value: Any, read: Callable[[str], Any]) -> Any:
    def in_text(text: str) -> str:
        return REFERENCE.sub(lambda match: str(read(match[1])), text)

    return apply_to_collection(value, str, in_text)


def map_values(config: RawConfig, change: Callable[[str, Any], Any], prefix: str = "") -> RawConfig:
    """A copy in which `change`, given a dotted key and its value, has replaced each value."""
    result = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            result[key] = map_values(value, change, f"{prefix}{key}.")
        else:
            result[key] = change(f"{prefix}{key}", value)
    return result


def stored_form(config: RawConfig, references: RawConfig, salt: str) -> tuple[RawConfig, RawConfig]:
    """The config to write, and run.json's entries `from_environment` and `masked`."""
    from_environment: dict[str, str | None] = {}
    masked_keys = []

    def store(key: str, value: Any) -> Any:
        if key not in references:
            if (safe := masked(key, value)) != value and value == value:  # NaN equals nothing
                masked_keys.append(key)
            return safe
        names = REFERENCE.findall(str(references[key]))
        may_change = within(key, (*FREE_KEYS, "data.dataset"))  # the fingerprint guards the data
        may_change |= any(is_secret(name, os.environ.get(name)) for name in names)
        from_environment[key] = None if may_change else _digest(key, value, salt)
        only_references = not _substitute(references[key], lambda name: "")
        safe = references[key] if only_references else masked(key, references[key])
        if safe == MASK and names:  # such as "Bearer ${oc.env:TOKEN}" under a secret's name
            safe = references[key]
        if safe != references[key]:
            masked_keys.append(key)
        return safe

    return map_values(config, store), {"from_environment": from_environment, "masked": masked_keys}


def _digest(key: str, value: Any, salt: str) -> str:
    """Tells whether a value has changed. It is slow, in case the value is a secret after all."""
    text = repr(masked(key, value)).encode(errors="backslashreplace")
    return hashlib.pbkdf2_hmac("sha256", text, salt.encode(), 100_000).hex()


def could_be(stored: Any, value: Any, key: str, record: RawConfig) -> bool:
    """Whether `value` fits what a run has stored under `key`. A secret may have been rotated."""
    if digest := record["from_environment"].get(key):
        return digest == _digest(key, value, record["id"])
    if key not in record["masked"] and key not in record["from_environment"]:
        return stored == value
    known_parts = REFERENCE.sub(MASK, str(stored)).split(MASK)
    pattern = ".*".join(map(re.escape, known_parts))
    return value is not None and bool(re.fullmatch(pattern, str(value), re.DOTALL))


def restore(config: RawConfig, record: RawConfig, given: Collection[str]) -> RawConfig:
    """A stored config with its real values. The keys in `given` hold the user's values already."""

    def real(key: str, value: Any) -> Any:
        if key in given:
            return value
        if key in record["masked"] and MASK in str(value):
            raise UserError(
                f"The run's config does not hold {key}, as it looked like a secret. Give it again: "
                f"add {key}=VALUE to this command."
            )
        names = REFERENCE.findall(str(value))
        if key not in record["from_environment"] or not names:
            return value
        for name in names:
            if name not in os.environ:
                raise UserError(f"The run reads {key} from the environment. Set {name}.")
        restored = _substitute(value, os.environ.get)
        if not could_be(value, restored, key, record):
            raise UserError(
                f"The run reads {key} from {value}, which had another value in training."
            )
        return restored

    return map_values(config, real)
