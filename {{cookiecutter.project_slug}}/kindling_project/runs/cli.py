"""From the command line to a checked config. Without torch's import, mistakes show at once."""

import gc
import hashlib
import os
import re
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import UserError, suggestion
from . import keys, launch, overrides

Config = dict[str, Any]

PACKAGE = Path(__file__).parents[1]
#: The folder of the scripts, configs and samples. A wheel carries them inside the package.
ROOT = PACKAGE.parent if (PACKAGE.parent / "configs/train.yaml").is_file() else PACKAGE / "_project"
CONFIGS = ROOT / "configs"


def command() -> None:
    """The installed commands, such as <project>-train, run the script of that name."""
    name = Path(sys.argv[0]).stem.rpartition("-")[2]
    sys.path.insert(0, "")  # as beside a script, a function for data.map may stand here
    runpy.run_path(str(ROOT / f"{name}.py"), run_name="__main__")


def main(
    job: Callable[[Config], object], config_name: str, on_devices: bool = True, light: bool = False
) -> None:
    """Runs `job` with the config that the command line describes, in a process for each device.

    A `light` job is called as it is, without waiting for torch's import.
    """
    gc.disable()  # until the imports are done: it would spend a fifth of their time finding nothing
    _register_resolver()
    multirun = bool({"-m", "--multirun"} & set(sys.argv))
    parsed = [overrides.parse(argument, CONFIGS, multirun) for argument in sys.argv[1:]]
    typed = [override for override in parsed if override]
    sys.argv[1:] = [str(new or old) for new, old in zip(parsed, sys.argv[1:], strict=True)]
    in_files: Config = {}
    if not {"-h", "--help", "--hydra-help", "--info"} & set(sys.argv):
        in_files = check(config_name, typed)
    swept = [override.key for override in typed if len(override.choices) > 1]
    if multirun:
        given = {override.key: override.choices[0] for override in typed}
        folds = str(given.get("data.split.folds", in_files.get("data.split.folds")))
        added = [f"hydra.sweep.dir={overrides.quoted(sweep := sweep_folder(typed))}"]
        if folds.isdecimal() and "data.split.fold" not in given:
            added.append(f"data.split.fold=range({folds})")
            swept.append("data.split.fold")
        first = 1 + (sys.argv[1] in ("-m", "--multirun"))
        sys.argv[first:first] = added

    def run(composed: DictConfig) -> Any:
        try:
            config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            sys.exit(f"Error: {str(error).splitlines()[0]}. See --help.")
        if light:
            try:
                return job(config)
            except UserError as error:
                sys.exit(f"Error: {error}")
        if config_name == "train":
            config["experiment"] = HydraConfig.get().runtime.choices["experiment"]
        if multirun:
            config["run_dir"] = str(Path(HydraConfig.get().sweep.dir) / _trial_name(swept))
        status = launch.run(script, config, on_devices, isolate=multirun)
        if status and not multirun:
            sys.exit(status)
        if status:
            failed.append(config["run_dir"])
            if HydraConfig.get().launcher._target_.startswith("hydra_plugins"):
                raise RuntimeError(f"The trial {config['run_dir']} failed.")

    script = launch.Job(os.path.abspath(job.__code__.co_filename), job.__name__)
    failed: list[str] = []
    hydra.main(str(CONFIGS), config_name, version_base="1.3")(run)()
    leads = os.environ.get("RANK", "0") == "0"
    if multirun and leads and len(list(Path(sweep).glob("*/metrics.json"))) > 1:
        from ..reports.comparison import compare

        with suppress(UserError):  # trials that cannot be compared have run all the same
            compare(Path(sweep))
    if failed:
        sys.exit(f"Error: these trials failed: {', '.join(failed)}")


def compose(experiment: str, *settings: str) -> Config:
    """train.py's config for a notebook or a test: compose("NAME", "data.batch_size=8")."""
    _register_resolver()
    typed = [
        overrides.parse(text, CONFIGS, False) for text in (f"experiment={experiment}", *settings)
    ]
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        config: Any = OmegaConf.to_container(
            hydra.compose("train", list(map(str, typed))), resolve=True
        )
    return config | {"experiment": experiment}


def _register_resolver() -> None:
    OmegaConf.register_new_resolver("project", lambda path: str(ROOT / path), replace=True)


def _options(group: str) -> list[str]:
    return sorted(file.stem for file in (CONFIGS / group).glob("*.yaml"))


def check(config_name: str, typed: list[overrides.Override]) -> Config:
    """Exits at a key or a group that is not known. Returns the values that the files give."""
    try:
        return _check(config_name, typed)
    except (UserError, HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        sys.exit(f"Error: {str(error).partition('Config search path')[0].strip()}")


def _check(config_name: str, typed: list[overrides.Override]) -> Config:
    groups = [override for override in typed if override.is_group]
    for group in groups:
        for choice in set(group.choices) - {*_options(group.key), "null"}:
            raise UserError(
                f"There is no {group.key} {choice!r}. {suggestion(choice, _options(group.key))}"
            )
    primary = yaml.safe_load((CONFIGS / "train.yaml").read_bytes())
    known = {key for key, _ in keys.flatten(primary)} - {"defaults"}
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        composed = hydra.compose(config_name, [f"{g.key}={g.choices[0]}" for g in groups])
    in_files = dict(keys.flatten(OmegaConf.to_container(composed)))  # type: ignore[arg-type]
    experiment = next((group.choices[0] for group in groups if group.key == "experiment"), None)
    place = f"in configs/experiment/{experiment}.yaml"
    if "experiment" in composed:
        raise UserError(f"The first line {place} must be: # @package _global_")
    if config_name == "train":
        for key in in_files:
            keys.check_key(key, known, place)
        known |= {*in_files, "experiment", "debug"}
    else:  # the other scripts take their own keys, and those of the data section
        known = {*in_files, *(key for key in known if key.startswith("data."))}
    for override in typed:
        if override.key in keys.OPEN and not override.is_group and override.value[:1] not in "{n":
            raise UserError(
                f"{override.key} is a section. Set one of its keys, as {override.key}.KEY=VALUE."
            )
        keys.check_key(override.key, known, "on the command line", lenient=override.added)
        for choice in override.choices:
            keys.check_kind(override.key, in_files.get(override.key), choice)
    if config_name == "train" and experiment is None:
        print("Choose an experiment, as in: python train.py +experiment=NAME\n")
        for name in _options("experiment"):
            lines = (CONFIGS / f"experiment/{name}.yaml").read_text("utf-8").splitlines()
            summary = lines[1] if len(lines) > 1 and lines[1].startswith("#") else ""
            print(f"  {name:24}{summary.lstrip('# ')}")
        sys.exit(bool(typed))
    return in_files


def sweep_folder(typed: list[overrides.Override], kind: str = "sweep") -> str:
    """The same for the same command, so that a repeated sweep skips its finished trials."""
    values = {override.key: override for override in typed}
    if "run_dir" in values:
        return os.path.expanduser(overrides.unquoted(values["run_dir"].value))
    fixed = sorted(
        str(o) for o in typed if len(o.choices) == 1 and not keys.within(o.key, launch.MACHINE_KEYS)
    )
    name = values["experiment"].choices[0] if "experiment" in values else "trials"
    return f"outputs/{name}-{kind}-{short_hash(fixed)}"


def _trial_name(swept: list[str]) -> str:
    pairs = dict(
        item.lstrip("+").split("=", 1) for item in HydraConfig.get().overrides.task if "=" in item
    )
    name = ",".join(f"{key}={pairs[key]}".replace("'", "") for key in sorted(swept)) or "trial"
    safe = re.sub(r"[^\w.,=+-]", "_", name)[:120]
    return safe if safe == name else f"{safe}-{short_hash(name)}"


def short_hash(value: object) -> str:
    return hashlib.sha256(os.fsencode(repr(value))).hexdigest()[:8]
