"""Decides whether a job may continue the run in its folder. It must be the very same run."""

import inspect
from typing import Any

from hydra.utils import get_object

from ..errors import UserError, listing, setting
from ..pretrained import FOLDER_KEYS, description_files, model_folder
from ..secrets import masked
from . import references
from .config import Config
from .folder import RunFolder
from .instantiation import argument_defaults
from .raw_config import FREE_KEYS, LENGTH_KEYS, RawConfig, defaults, flatten, within


def check_same(run: RunFolder, config: Config, fingerprint: str) -> bool:
    """Refuses any change but a new length with `extend`, and says whether there is one."""
    changes = _changed_settings(run, config)
    lines = [f"  {key}: {old} -> {masked(key, new)}" for key, (old, new) in changes.items()]
    others = _changed_model_files(run, config)
    if not run.was_trained_on(fingerprint):
        saved = run.record["data_fingerprint"]
        others.append(f"  the data's rows, labels or splits: {saved[-8:]} -> {fingerprint[-8:]}")
    only_longer = config.extend and all(within(key, LENGTH_KEYS) for key in changes)
    if not others and (only_longer or not changes):
        return bool(changes)
    raise UserError(
        f"{run.path} holds a run that differs from this one:\n" + "\n".join(lines + others) + "\n"
        "Choose another run_dir, with init_from=DIR to start from this run's weights. "
        "If only the length differs, extend=true trains the run for longer."
    )


def check_resumable(run: RunFolder) -> None:
    """Without last.ckpt, training would start over and replace the best weights and the history."""
    if run.last.exists():
        return
    if run.best.exists():
        remedy = f"add {setting('init_from', run.path)} and choose another run_dir"
        remedy = f"To go on from its best weights, {remedy}."
    else:
        remedy = "Its best.ckpt is gone too, so choose another run_dir."
    raise UserError(f"{run.path} cannot continue, as it has lost checkpoints/last.ckpt. {remedy}")


def _changed_settings(run: RunFolder, config: Config) -> dict[str, tuple[Any, Any]]:
    """Each key's value in the run and in this job, where they differ."""
    before, record = run.settings, run.record
    now = dict(flatten(config.raw))
    changes = {}
    for key in before | now:
        if within(key, FREE_KEYS):
            continue
        if key in before and key in now:
            old, new = before[key], now[key]
        elif key in before:
            old, new = before[key], _default(key, now)
        else:
            old, new = _default(key, now), now[key]
            typed = within(key, tuple(config.origin.typed))
            if not typed and (new == "auto" or old is inspect.Parameter.empty):
                continue  # an update has added this key, and its code had no other default
        if key not in before or key not in now:
            old, new = (None if own is inspect.Parameter.empty else own for own in (old, new))
            if not old and not new:  # null, false, 0 and [] all mean that nothing is set
                continue
        if not references.could_be(old, new, key, record):
            changes[key] = old, new
    return changes


def _default(key: str, settings: RawConfig) -> Any:
    """What a key stands for when a config lacks it. `Parameter.empty` if it cannot be left out."""
    section, _, name = key.rpartition(".")
    if target := settings.get(f"{section}._target_"):
        default = argument_defaults(get_object(target))[0].get(name)
        return list(default) if isinstance(default, tuple) else default
    in_train_yaml = dict(flatten(defaults()))
    if key in in_train_yaml and settings.get(key, in_train_yaml[key]) == in_train_yaml[key]:
        return in_train_yaml[key]
    return in_train_yaml.get(key) if within(key, ("data.columns",)) else inspect.Parameter.empty


def _changed_model_files(run: RunFolder, config: Config) -> list[str]:
    """Training reads the tokenizer and settings from model.name, and predicting the run's copy."""
    lines = []
    for key, place in FOLDER_KEYS.items():
        if (name := config.model.get(key)) and (run.path / place).is_dir():
            source = model_folder(str(name))
            changed = [
                copy.name
                for copy in description_files(run.path / place)
                if not (source / copy.name).is_file()
                or (source / copy.name).read_bytes() != copy.read_bytes()
            ]
            if changed:
                lines.append(f"  the files of model.{key}: {listing(changed)}")
    return lines
