"""The name of a run's folder, where the config gives none."""

import datetime
import os
import uuid
from contextlib import suppress
from pathlib import Path

from ..errors import UserError
from .config import Config
from .folder import RunFolder
from .raw_config import MACHINE_KEYS, RawConfig, short_hash, within


def run_dir(config: Config) -> str:
    """A job that its scheduler starts again gets the same name, and so continues its run."""
    if config.run_dir:
        return config.run_dir
    if job := _restartable_job():
        typed = config.origin.typed.items()
        command = sorted(item for item in typed if not within(item[0], MACHINE_KEYS))
        return f"outputs/{config.experiment}-job{job}-{short_hash(command)}"
    now = datetime.datetime.now()
    return f"outputs/{config.experiment}-{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"


def folder_of_job(config: RawConfig) -> RunFolder | None:
    """The folder that this launch has claimed, for a process that did not see it chosen."""
    if "origin" not in config:
        return None
    paths = [config["run_dir"]] if config["run_dir"] else Path("outputs").glob("*")
    for run in map(RunFolder, paths):
        with suppress(UserError):
            if run.exists() and run.record.get("job") == config["origin"]["job"]:
                return run
    return None


def _restartable_job() -> str | None:
    if job := os.environ.get("SLURM_JOB_ID"):
        return job
    if not (job := os.environ.get("TORCHELASTIC_RUN_ID")):
        return None
    if job != "none":
        return short_hash(job)
    # Without --rdzv-id, every job has that id. Each torchrun has a log folder of its own, in
    # which a worker's file is attempt_N/RANK/error.json.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return short_hash(error_file.parent.parent.parent if error_file.name else os.getppid())
