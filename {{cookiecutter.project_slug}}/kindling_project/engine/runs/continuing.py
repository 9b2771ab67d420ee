"""Decides whether a job may continue the run in its folder. It must be the very same run."""

import inspect

from hydra.utils import get_object

from ..errors import UserError, listing, setting
from ..pretrained import FOLDER_KEYS, description_files, model_folder
from ..secrets import masked
from . import references
from .config import Config
from .folder import RunFolder
from .instantiation import argument_defaults
from .migrations import ADDED_KEYS
from .raw_config import FREE_KEYS, LENGTH_KEYS, RawConfig, defaults, flatten, within
from .unused import unused_keys


def keep_earlier_defaults(run: RunFolder, config: Config) -> None:
    """Gives a job the defaults that its run began with, apart from what the command has typed."""
    for added, changed in ADDED_KEYS.items() if run.has_begun() else ():
        if added in run.settings or added not in dict(flatten(config.raw)):
            continue
        for key in {added, *changed} - config.origin.typed.keys():
            section, _, name = key.partition(".")
            config.raw[section].pop(name, None)
            if key in run.settings:
                config.raw[section][name] = run.settings[key]
        config.reread()


def check_same(run: RunFolder, config: Config, fingerprint: str) -> bool:
    """Refuses a job that differs from the run, and returns whether the job extends the run.

    The only difference that is allowed is a new training length, with `extend=true`.
    """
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
        f"{run.name} holds a run that differs from this one:\n" + "\n".join(lines + others) + "\n"
        "Choose another run_dir, with init_from=DIR to start from this run's weights. "
        "If only the length differs, extend=true trains the run for longer."
    )


def check_resumable(run: RunFolder) -> None:
    """Refuses a run without last.ckpt. Starting over would replace its best weights and history."""
    if run.last.exists():
        return
    if run.best.exists():
        remedy = f"add {setting('init_from', run.name)} and choose another run_dir"
        remedy = f"To go on from its best weights, {remedy}."
    else:
        remedy = "Its best.ckpt is gone too, so choose another run_dir."
    raise UserError(f"{run.name} cannot continue, as it has lost checkpoints/last.ckpt. {remedy}")


def _changed_settings(run: RunFolder, config: Config) -> dict[str, tuple[object, object]]:
    """Returns the keys that differ, each with its value in the run and its value in this job."""
    before = run.settings
    record = run.record
    now = dict(flatten(config.raw))
    ignored = FREE_KEYS + unused_keys(config)
    changes = {}
    for key in before | now:
        if within(key, ignored):
            continue
        if key in before and key in now:
            old, new = before[key], now[key]
        elif key in before:
            old, new = before[key], _default(key, now)
        else:
            old, new = _default(key, now), now[key]
            typed = within(key, tuple(config.origin.typed))
            if not typed and (new == "auto" or old is inspect.Parameter.empty):
                continue  # An update has added this key, and the code had no other default for it.
        if key not in before or key not in now:
            old = None if old is inspect.Parameter.empty else old
            new = None if new is inspect.Parameter.empty else new
            if not old and not new:  # null, false, 0 and [] all mean that nothing is set.
                continue
        if not references.could_be(old, new, key, record):
            changes[key] = old, new
    return changes


def _default(key: str, settings: RawConfig) -> object:
    """Returns the value that applies if a config lacks `key`, or else `Parameter.empty`."""
    section, _, name = key.rpartition(".")
    if target := settings.get(f"{section}._target_"):
        default = argument_defaults(get_object(target))[0].get(name)
        return list(default) if isinstance(default, tuple) else default
    in_train_yaml = dict(flatten(defaults()))
    if key in in_train_yaml and settings.get(key, in_train_yaml[key]) == in_train_yaml[key]:
        return in_train_yaml[key]
    if within(key, ("data.columns",)):
        return in_train_yaml.get(key)
    return inspect.Parameter.empty


def _changed_model_files(run: RunFolder, config: Config) -> list[str]:
    """Returns a line for each pretrained model whose files differ from the run's copy of them.

    Training reads the tokenizer and settings from model.name, while predicting reads the copy.
    """
    lines = []
    for key, subfolder in FOLDER_KEYS.items():
        name = config.model.get(key)
        if not name or not (run.path / subfolder).is_dir():
            continue
        source = model_folder(str(name))
        changed = []
        for copy in description_files(run.path / subfolder):
            original = source / copy.name
            if not original.is_file() or original.read_bytes() != copy.read_bytes():
                changed.append(copy.name)
        if changed:
            lines.append(f"  the files of model.{key}: {listing(changed)}")
    return lines
