"""How a run stores its config without secrets, and gets the real values back.

A value that came from `${oc.env:NAME}` is stored as that reference, and read from the environment
again when the run is opened. A literal secret is masked, and must then be given again. run.json
lists the keys of both kinds, so any other text that looks like them stays as it is.
"""

import hashlib
import os
import re
from collections.abc import Callable, Collection

from lightning_utilities import apply_to_collection
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from ..errors import UserError
from ..secrets import MASK, is_secret, masked
from .folder import RunRecord
from .raw_config import FREE_KEYS, MACHINE_KEYS, RawConfig, flatten, within

REFERENCE = re.compile(r"\$\{oc\.env:([^}]+)\}")


def find_references(composed: DictConfig, resolved: RawConfig) -> RawConfig:
    """Returns the values that read environment variables, by dotted key.

    Their `${oc.env:NAME}` is left as it is, and every other interpolation is resolved.
    """

    def keep(name: str, *default: object) -> object:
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


def _select(composed: DictConfig, key: str) -> object:
    try:
        value = OmegaConf.select(composed, key)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException:  # Another resolver needs the variable's real value.
        return None


def _substitute(value: object, read: Callable[[str], str | None]) -> object:
    """Replaces each `${oc.env:NAME}` in a value by `read(NAME)`."""

    def in_text(text: str) -> str:
        return REFERENCE.sub(lambda match: str(read(match[1])), text)

    return apply_to_collection(value, str, in_text)


def map_values(
    config: RawConfig, change: Callable[[str, object], object], prefix: str = ""
) -> RawConfig:
    """Returns a copy of the config in which each value is `change(dotted_key, value)`."""
    result: RawConfig = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            result[key] = map_values(value, change, f"{prefix}{key}.")
        else:
            result[key] = change(f"{prefix}{key}", value)
    return result


def stored_form(config: RawConfig, references: RawConfig, salt: str) -> tuple[RawConfig, RawConfig]:
    """Returns the config to write, and run.json's entries `from_environment` and `masked`."""
    from_environment: dict[str, str | None] = {}
    masked_keys = []

    def store(key: str, value: object) -> object:
        if key not in references:
            safe = masked(key, value)
            is_nan = value != value  # NaN would look changed, as it does not equal itself.
            if safe != value and not is_nan:
                masked_keys.append(key)
            return safe
        reference = references[key]
        names = REFERENCE.findall(str(reference))
        # data.dataset may change too, because the data's fingerprint is compared instead.
        may_change = within(key, (*FREE_KEYS, "data.dataset"))
        may_change |= any(is_secret(name, os.environ.get(name)) for name in names)
        from_environment[key] = None if may_change else _digest(key, value, salt)
        only_references = not _substitute(reference, lambda name: "")
        safe = reference if only_references else masked(key, reference)
        if safe == MASK and names:  # An example is "Bearer ${oc.env:TOKEN}" under a secret's name.
            safe = reference
        if safe != reference:
            masked_keys.append(key)
        return safe

    return map_values(config, store), {"from_environment": from_environment, "masked": masked_keys}


def _digest(key: str, value: object, salt: str) -> str:
    """Hashes a value to detect a change. The hash is slow, in case the value is a secret."""
    text = repr(masked(key, value)).encode(errors="backslashreplace")
    return hashlib.pbkdf2_hmac("sha256", text, salt.encode(), 100_000).hex()


def could_be(stored: object, value: object, key: str, record: RunRecord) -> bool:
    """Says whether `value` matches what a run has stored under `key`.

    The secret parts of a value match anything, since a secret may have been rotated.
    """
    if digest := record["from_environment"].get(key):
        return digest == _digest(key, value, record["id"])
    if key not in record["masked"] and key not in record["from_environment"]:
        return stored == value
    known_parts = REFERENCE.sub(MASK, str(stored)).split(MASK)
    pattern = ".*".join(map(re.escape, known_parts))
    return value is not None and bool(re.fullmatch(pattern, str(value), re.DOTALL))


def restore(config: RawConfig, record: RunRecord, given: Collection[str]) -> RawConfig:
    """Returns a stored config with its real values. The user has overridden the keys in `given`."""

    def real(key: str, value: object) -> object:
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
