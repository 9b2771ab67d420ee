"""Turns the command line into a checked config.

Nothing that this module imports may import torch or NumPy, so that --help and errors show at once.
"""

import argparse
import gc
import importlib.util
import os
import re
import runpy
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import UserError
from ..files import local_path
from ..remote.bucket import is_address
from ..runs.config import Config
from ..runs.raw_config import CONFIGS, ROOT, RawConfig, flatten
from ..runs.references import find_references
from . import keys, launch, overrides
from .sweeps import Sweep

#: Matches the key in a reference such as ${data.path} or ${oc.select:model.name,null}.
LINK = re.compile(r"\$\{(?:oc\.select:)?([\w.]+)[,}]")
SEARCH_HELP = """\
Searches for settings with Optuna. It takes trials=N, and train.py's keys with ranges:

python search.py +experiment=NAME trials=20 'optimizer.lr=tag(log,interval(1e-5,1e-3))' \\
    data.batch_size=16,32 'scheduler.warmup=interval(0,0.2)' run_dir=outputs/search"""


def command() -> None:
    """Runs the script that an installed command stands for, as train.py for <project>-train."""
    name = Path(sys.argv[0]).stem.rpartition("-")[2]
    # A function for data.map may be in the current folder, so that folder goes last on the path.
    # It is left out if it is inside a run's folder, since a run may come from someone else.
    if not any((folder / "run.json").exists() for folder in (Path.cwd(), *Path.cwd().parents)):
        sys.path.append("")
    runpy.run_path(str(ROOT / f"{name}.py"), run_name="__main__")


def main(train: Callable[[Config], None]) -> None:
    """Calls train.py's function with the command line's config, in a process for each device."""
    script = os.path.abspath(train.__code__.co_filename)
    _run(launch.Job(script, train.__name__, config_name="train", on_devices=True))


def run_command(name: str) -> None:
    """Runs one of the other scripts, such as "predict". This folder has a module for each."""
    if name == "search":
        return _search()
    config_name = "train" if name == "prepare" else name
    on_devices = name in ("evaluate", "predict", "audit")
    job = launch.Job(f"{__package__}.{name}", name, config_name, on_devices)
    return _run(job, needs_torch=name not in ("compare", "cache"))


def _search() -> None:
    if {"-h", "--help"} & set(sys.argv) or len(sys.argv) == 1:
        print(SEARCH_HELP)
        return
    if not importlib.util.find_spec("optuna"):
        sys.exit("Error: a search needs Optuna: pip install -e '.[search]'")
    from .search import search

    with exit_at_mistakes():
        search(sys.argv[1:])


def _run(job: launch.Job, needs_torch: bool = True) -> None:
    # Garbage collection would take a fifth of the imports' time. process.set_up turns it on again.
    gc.disable()
    _register_resolver()
    config_name = job.config_name
    with exit_at_mistakes():
        sweep = _rewrite_arguments(config_name)

    def run(composed: DictConfig) -> None:
        with exit_at_mistakes():  # Hydra would add a traceback to the message.
            config = _resolved(composed)
            for key in ("run_dir", "init_from", "output"):
                if config.get(key) and not is_address(config[key]):
                    local_path(key, config[key])
            if config_name == "train":
                config["origin"] = _origin(composed, config, HydraConfig.get().overrides.task)
                config["experiment"] = HydraConfig.get().runtime.choices["experiment"]
            if not needs_torch:
                job.call(config)
            elif sweep:
                sweep.run_trial(job, config)
            else:
                status = launch.run(job, config, isolate=False)
                if status:
                    sys.exit(status)

    # From Python 3.14 on, argparse checks help texts, and refuses one of Hydra 1.3's (issue 3121).
    with mock.patch.object(argparse.ArgumentParser, "_check_help", create=True):
        hydra.main(str(CONFIGS), config_name, version_base="1.3")(run)()
    if sweep:
        sweep.finish()


@contextmanager
def exit_at_mistakes() -> Iterator[None]:
    """Exits at a UserError, with its message and no traceback."""
    try:
        yield
    except UserError as error:
        sys.exit(f"Error: {error}")


def _rewrite_arguments(config_name: str) -> Sweep | None:
    """Checks the command line, and rewrites `sys.argv` for Hydra. Returns a --multirun's Sweep."""
    multirun = bool({"-m", "--multirun"} & set(sys.argv))
    parsed = [overrides.parse(argument, multirun) for argument in sys.argv[1:]]
    typed = [override for override in parsed if override]
    sys.argv[1:] = [str(new or old) for new, old in zip(parsed, sys.argv[1:], strict=True)]
    if {"-h", "--help", "--hydra-help", "--info"} & set(sys.argv):
        return None
    in_files = keys.check(config_name, typed)
    if config_name == "train" and not any(override.key == "experiment" for override in typed):
        _list_experiments()
        sys.exit(bool(typed))
    if any(argument.lstrip("+").startswith("hydra.run.dir=") for argument in sys.argv):
        raise UserError("hydra.run.dir has no effect here. Name the run's folder with run_dir=DIR.")
    if not multirun:
        return None
    if config_name != "train":
        raise UserError("Only train.py and prepare.py take --multirun. Run one command at a time.")
    sweep = Sweep(typed, in_files)
    # Hydra needs all overrides side by side, with no flag between them.
    first = 2 if sys.argv[1] in ("-m", "--multirun") else 1
    sys.argv[first:first] = sweep.added
    return sweep


def _list_experiments() -> None:
    print("Choose an experiment, as in: python train.py +experiment=NAME\n")
    for file in sorted(CONFIGS.glob("experiment/*.yaml")):
        summary = re.match(r".*\n# *(.*)", file.read_text("utf-8"))
        print(f"  {file.stem:24}{summary[1] if summary else ''}")


def _resolved(composed: DictConfig) -> RawConfig:
    try:
        config = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        return cast(RawConfig, config)
    except OmegaConfBaseException as error:
        raise UserError(f"{str(error).splitlines()[0]}. See --help.") from error


def compose(experiment: str, *settings: str) -> Config:
    """Returns train.py's config for a notebook or a test: compose("NAME", "data.batch_size=8")."""
    _register_resolver()
    arguments = (f"experiment={experiment}", *settings)
    typed = [str(overrides.parse(text) or text) for text in arguments]
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        composed = hydra.compose("train", typed)
    config = _resolved(composed)
    config |= {"origin": _origin(composed, config, typed), "experiment": experiment}
    return Config.read(config)


def _origin(composed: DictConfig, config: RawConfig, typed: Sequence[str]) -> RawConfig:
    """Returns the fields of `Origin`, which says where the config's values came from."""
    pairs = (text.lstrip("+~").partition("=") for text in typed)
    unresolved = flatten(cast(RawConfig, OmegaConf.to_container(composed)))
    links = [(key, other) for key, value in unresolved for other in LINK.findall(str(value))]
    return {
        "links": links,
        "job": uuid.uuid4().hex,
        "typed": {key: value for key, _, value in pairs},
        "references": find_references(composed, config),
    }


def _register_resolver() -> None:
    OmegaConf.register_new_resolver("project", lambda path: str(ROOT / path), replace=True)
