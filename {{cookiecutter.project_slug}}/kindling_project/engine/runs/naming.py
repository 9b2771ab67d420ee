"""Names a run's folder when the config gives no run_dir."""

import datetime
import os
import uuid
from contextlib import suppress
from pathlib import Path

from ..errors import UserError
from ..remote.bucket import is_address
from .config import Config
from .folder import RunFolder
from .raw_config import MACHINE_KEYS, RawConfig, short_hash, within


def run_dir(config: Config) -> str:
    """Returns the run's folder. A requeued job gets the same name, and so resumes its run."""
    if config.run_dir:
        return config.run_dir
    if job := _restartable_job():
        typed = config.origin.typed.items()
        command = sorted(item for item in typed if not within(item[0], MACHINE_KEYS))
        return f"outputs/{config.experiment}-job{job}-{short_hash(command)}"
    now = datetime.datetime.now()
    return f"outputs/{config.experiment}-{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"


def folder_of_job(config: RawConfig) -> RunFolder | None:
    """Finds the folder that this launch has claimed. The parent of the ranks is not told it."""
    if "origin" not in config or is_address(config["run_dir"]):
        return None
    paths = [config["run_dir"]] if config["run_dir"] else Path("outputs").glob("*")
    for run in map(RunFolder, paths):
        with suppress(UserError):
            if run.exists() and run.record.get("job") == config["origin"]["job"]:
                return run
    return None


def _restartable_job() -> str | None:
    """Returns an id that stays the same when SLURM or torchrun restarts the job."""
    if job := os.environ.get("SLURM_JOB_ID"):
        return job
    job = os.environ.get("TORCHELASTIC_RUN_ID")
    if not job:
        return None
    if job != "none":
        return short_hash(job)
    # Without --rdzv-id, every job has the id "none". But each torchrun has a log folder of its own,
    # in which a worker's error file is attempt_N/RANK/error.json.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return short_hash(error_file.parent.parent.parent if error_file.name else os.getppid())
