"""From the command line to a checked config. Without torch's import, mistakes show at once."""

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
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import UserError
from ..files import local_path
from ..runs.config import Config
from ..runs.raw_config import CONFIGS, ROOT, RawConfig
from ..runs.references import find_references
from . import keys, launch, overrides
from .sweeps import Sweep

SEARCH_HELP = """\
Searches for settings with Optuna. It takes trials=N, and train.py's keys with ranges:

python search.py +experiment=NAME trials=20 'optimizer.lr=tag(log,interval(1e-5,1e-3))' \\
    data.batch_size=16,32 'scheduler.warmup=interval(0,0.2)' run_dir=outputs/search"""


def command() -> None:
    """The installed commands, such as <project>-train, run the script of that name."""
    name = Path(sys.argv[0]).stem.rpartition("-")[2]
    # As beside a script, a function for data.map may stand in the current folder. That folder
    # comes last, and never if it is part of a run, which may be someone else's.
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
    # Until the imports are done, the collector would spend a fifth of their time finding nothing.
    gc.disable()
    _register_resolver()
    config_name = job.config_name
    with exit_at_mistakes():
        sweep = _rewrite_arguments(config_name)

    def run(composed: DictConfig) -> None:
        with exit_at_mistakes():  # before Hydra adds a traceback
            config = _resolved(composed)
            for key in ("run_dir", "init_from", "output"):
                if config.get(key):
                    local_path(key, config[key])
            if config_name == "train":
                config["origin"] = _origin(composed, config, HydraConfig.get().overrides.task)
                config["experiment"] = HydraConfig.get().runtime.choices["experiment"]
            if not needs_torch:
                job.call(config)
            elif sweep:
                sweep.run_trial(job, config)
            elif status := launch.run(job, config, isolate=False):
                sys.exit(status)

    hydra.main(str(CONFIGS), config_name, version_base="1.3")(run)()
    if sweep:
        sweep.finish()


@contextmanager
def exit_at_mistakes() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        sys.exit(f"Error: {error}")


def _rewrite_arguments(config_name: str) -> Sweep | None:
    """Checks the command line, and leaves it in `sys.argv` as Hydra needs it."""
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
    first = 2 if sys.argv[1] in ("-m", "--multirun") else 1  # a flag may not part the overrides
    sys.argv[first:first] = sweep.added
    return sweep


def _list_experiments() -> None:
    print("Choose an experiment, as in: python train.py +experiment=NAME\n")
    for file in sorted(CONFIGS.glob("experiment/*.yaml")):
        summary = re.match(r".*\n# *(.*)", file.read_text("utf-8"))
        print(f"  {file.stem:24}{summary[1] if summary else ''}")


def _resolved(composed: DictConfig) -> Any:
    try:
        return OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{str(error).splitlines()[0]}. See --help.") from error


def compose(experiment: str, *settings: str) -> Config:
    """train.py's config for a notebook or a test: compose("NAME", "data.batch_size=8")."""
    _register_resolver()
    typed = [str(overrides.parse(text)) for text in (f"experiment={experiment}", *settings)]
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        composed = hydra.compose("train", typed)
    config = _resolved(composed)
    config |= {"origin": _origin(composed, config, typed), "experiment": experiment}
    return Config.read(config)


def _origin(composed: DictConfig, config: RawConfig, typed: Sequence[str]) -> RawConfig:
    """Where the values came from: the command line and the environment. `job` names this launch."""
    pairs = (text.lstrip("+~").partition("=") for text in typed)
    return {
        "job": uuid.uuid4().hex,
        "typed": {key: value for key, _, value in pairs},
        "references": find_references(composed, config),
    }


def _register_resolver() -> None:
    OmegaConf.register_new_resolver("project", lambda path: str(ROOT / path), replace=True)
