"""Gives each trial of a --multirun its folder, and compares them at the end. Hydra lists them."""

import re
import sys
from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from ..errors import UserError
from ..files import local_path
from ..remote.bucket import is_address
from ..runs.folder import folder_of_runs
from ..runs.raw_config import MACHINE_KEYS, RawConfig, short_hash, within
from ..terminal import is_first_process
from . import launch
from .overrides import Override, quoted, unquoted, without_secrets


class Sweep:
    def __init__(self, typed: list[Override], in_files: RawConfig) -> None:
        given = [unquoted(override.value) for override in typed if override.key == "run_dir"]
        #: The trials' folder in object storage, if they have one. Hydra's own is always local.
        self.address = given[-1].rstrip("/") if given and is_address(given[-1]) else None
        local = [override for override in typed if not self.address or override.key != "run_dir"]
        self.folder = sweep_folder(local, "sweep")
        self.swept = [override.key for override in typed if len(override.choices) > 1]
        self.failed: list[str] = []
        #: The overrides that Hydra gets in addition to those on the command line.
        self.added = [f"hydra.sweep.dir={quoted(str(self.folder))}"]
        typed_values = {override.key: override.choices[0] for override in typed}
        folds = str((in_files | typed_values).get("data.split.folds"))
        if folds.isdecimal() and "data.split.fold" not in typed_values:
            self.added.append(f"data.split.fold=range({folds})")
            self.swept.append("data.split.fold")

    def run_trial(self, job: launch.Job, config: RawConfig) -> None:
        hydra = HydraConfig.get()
        self._remove_hydras_record()
        config["origin"]["references"].pop("run_dir", None)
        name = self._trial_name(hydra.overrides.task)
        local = str(Path(hydra.sweep.dir) / name)
        config["run_dir"] = f"{self.address}/{name}" if self.address else local
        if launch.run(job, config, isolate=True):
            self.failed.append(config["run_dir"])
            # A launcher plugin runs the trial in another process, whose `failed` no one reads.
            if hydra.launcher._target_.startswith("hydra_plugins"):
                raise RuntimeError(f"The trial {config['run_dir']} failed.")

    def _trial_name(self, chosen: list[str]) -> str:
        """Names a trial's folder after its swept values. A name that is altered gets a hash."""
        values = dict(item.lstrip("+").split("=", 1) for item in chosen if "=" in item)
        settings = [f"{key}={values[key]}" for key in sorted(self.swept)]
        name = ",".join(settings).replace("'", "")
        shown = ",".join(map(without_secrets, settings)).replace("'", "")
        safe = re.sub(r"[^\w.,=+-]", "_", shown)[:120]
        if safe != name:
            return f"{safe}-{short_hash(name)}"
        return safe or "trial"

    def _remove_hydras_record(self) -> None:
        """Removes multirun.yaml, which holds the command line with any secrets in it.

        Nothing is lost, since each trial stores its own config.
        """
        (self.folder / "multirun.yaml").unlink(missing_ok=True)

    def finish(self) -> None:
        if is_first_process():
            with suppress(UserError):  # The sweep has not failed if its trials cannot be compared.
                self._compare()
        if self.failed:
            sys.exit(f"Error: these trials failed: {', '.join(self.failed)}")

    def _compare(self) -> None:
        from ..reports.comparison import compare  # At the top, this would slow down --help.

        with folder_of_runs(self.address or str(self.folder)) as folder:
            if len(list(folder.glob("*/metrics.json"))) > 1:
                compare(folder)


def sweep_folder(typed: list[Override], kind: str) -> Path:
    """Returns the same folder for the same command, so a repeated sweep skips finished trials."""
    values = {override.key: override for override in typed}
    if "run_dir" in values:
        return local_path("run_dir", unquoted(values["run_dir"].value))
    fixed = [
        override
        for override in typed
        if len(override.choices) == 1 and not within(override.key, MACHINE_KEYS)
    ]
    name = values["experiment"].choices[0] if "experiment" in values else "trials"
    return Path(f"outputs/{name}-{kind}-{short_hash(sorted(map(str, fixed)))}")
