"""--multirun: where each trial goes, and how a sweep ends. Hydra enumerates the trials."""

import re
import sys
from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from ..errors import UserError
from ..files import local_path
from ..runs.raw_config import MACHINE_KEYS, RawConfig, short_hash, within
from ..terminal import is_first_process
from . import launch
from .overrides import Override, quoted, unquoted, without_secrets


class Sweep:
    def __init__(self, typed: list[Override], in_files: RawConfig) -> None:
        self.folder = sweep_folder(typed, "sweep")
        self.swept = [override.key for override in typed if len(override.choices) > 1]
        self.failed: list[str] = []
        #: Overrides for Hydra, beside those that were typed.
        self.added = [f"hydra.sweep.dir={quoted(str(self.folder))}"]
        given = {override.key: override.choices[0] for override in typed}
        folds = str((in_files | given).get("data.split.folds"))
        if folds.isdecimal() and "data.split.fold" not in given:
            self.added.append(f"data.split.fold=range({folds})")
            self.swept.append("data.split.fold")

    def run_trial(self, job: launch.Job, config: RawConfig) -> None:
        hydra = HydraConfig.get()
        self._remove_hydras_record()
        config["origin"]["references"].pop("run_dir", None)
        config["run_dir"] = str(Path(hydra.sweep.dir) / self._trial_name(hydra.overrides.task))
        if launch.run(job, config, isolate=True):
            self.failed.append(config["run_dir"])
            if hydra.launcher._target_.startswith("hydra_plugins"):  # `finish` runs elsewhere
                raise RuntimeError(f"The trial {config['run_dir']} failed.")

    def _trial_name(self, chosen: list[str]) -> str:
        values = dict(item.lstrip("+").split("=", 1) for item in chosen if "=" in item)
        name = ",".join(f"{key}={values[key]}" for key in sorted(self.swept)).replace("'", "")
        shown = ",".join(without_secrets(f"{key}={values[key]}") for key in sorted(self.swept))
        safe = re.sub(r"[^\w.,=+-]", "_", shown.replace("'", ""))[:120]
        return (safe or "trial") if safe == name else f"{safe}-{short_hash(name)}"

    def _remove_hydras_record(self) -> None:
        """Hydra writes the command line into it, with any secrets. Each trial keeps its config."""
        (self.folder / "multirun.yaml").unlink(missing_ok=True)

    def finish(self) -> None:
        if is_first_process() and len(list(self.folder.glob("*/metrics.json"))) > 1:
            from ..reports.comparison import compare  # its imports would slow --help

            with suppress(UserError):  # trials that cannot be compared have run all the same
                compare(self.folder)
        if self.failed:
            sys.exit(f"Error: these trials failed: {', '.join(self.failed)}")


def sweep_folder(typed: list[Override], kind: str) -> Path:
    """The same for the same command, so that a repeated sweep skips its finished trials."""
    values = {override.key: override for override in typed}
    if "run_dir" in values:
        return local_path("run_dir", unquoted(values["run_dir"].value))
    fixed = [own for own in typed if len(own.choices) == 1 and not within(own.key, MACHINE_KEYS)]
    name = values["experiment"].choices[0] if "experiment" in values else "trials"
    return Path(f"outputs/{name}-{kind}-{short_hash(sorted(map(str, fixed)))}")
