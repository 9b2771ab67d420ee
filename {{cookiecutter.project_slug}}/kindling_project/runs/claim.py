"""Takes a folder for a job: starts a run in it, or checks that it holds this very run.

All ranks call `claim`, and rank 0 alone writes.
"""

import datetime
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from .. import ranks
from ..errors import UserError, setting
from ..files import locked, remove_partial_files, write_json, writing
from ..pretrained import FOLDER_KEYS, copy_description, model_folder
from ..secrets import masked
from ..signals import Stopped
from . import provenance, references
from .config import (
    FREE_KEYS,
    LENGTH_KEYS,
    MACHINE_KEYS,
    Config,
    defaults,
    flatten,
    short_hash,
    within,
)
from .folder import FORMAT, RunFolder

RUN_FILES = ("config.yaml", "metrics.json", "history.csv", "splits.csv", "checkpoints", "model")


@contextmanager
def claim(config: Config, fingerprint: str, status: str = "running") -> Iterator[RunFolder]:
    """The folder stays locked, and its record says how the job ended."""
    run = RunFolder(ranks.once(lambda: config["run_dir"] or _new_name(config)))
    with ExitStack() as stack:

        def take() -> None:
            if not run.exists() and any((run.path / name).exists() for name in RUN_FILES):
                raise UserError(
                    f"{run.path} holds files that a run would overwrite. Choose another run_dir."
                )
            busy = f"Another job is running in {run.path}. Choose another run_dir."
            stack.enter_context(locked(run.path / ".lock", busy))
            remove_partial_files(run.last.parent)
            _begin(run, config, fingerprint, status)

        ranks.once(take)
        if not run.exists():
            raise UserError(f"This node cannot see {run.path}. Put run_dir on a shared disk.")
        try:
            yield run
        except BaseException as error:
            stopped = isinstance(error, Stopped | KeyboardInterrupt)
            with suppress(UserError):
                if ranks.rank() == 0 and run.record["status"] != "finished":
                    run.update(status="stopped" if stopped else "failed")
            if stopped and error.args:
                folder = setting("run_dir", run.path)
                error.args = (f"{error} To go on, repeat the command with {folder}",)
            raise


def _begin(run: RunFolder, config: Config, fingerprint: str, status: str) -> None:
    record = run.record if run.exists() else {}
    origin = config["origin"]
    config = {key: value for key, value in config.items() if key != "origin"}
    if run.last.exists() or run.best.exists():
        extended = _check_same(run, config, fingerprint)
        if status == "prepared" or (record["status"] == "finished" and not extended):
            return
    attempt = provenance.environment(config)
    record.setdefault("id", uuid.uuid4().hex)
    record.setdefault("attempts", []).append(attempt)
    record |= attempt | {"format": FORMAT, "status": status, "data_fingerprint": fingerprint}
    stored, hidden = references.stored_form(config, origin["references"], record["id"])
    write_json(run.path / "run.json", record | hidden)
    run.write_config(stored)
    for key, place in FOLDER_KEYS.items():
        if name := (config["model"] or {}).get(key):
            with writing(run.path):
                copy_description(model_folder(str(name)), run.path / place)


def _check_same(run: RunFolder, config: Config, fingerprint: str) -> bool:
    """Refuses any change but a new length with `extend`, and says whether there is one."""
    # A key that the project has gained since then had its default.
    before = dict(flatten(defaults())) | run.settings
    now = dict(flatten(config))
    record = run.record
    differing = [
        key
        for key in before | now
        if not references.could_be(before.get(key), now.get(key), key, record)
    ]
    changed = [key for key in differing if not within(key, FREE_KEYS)]
    lines = [f"  {key}: {before.get(key)} -> {masked(key, now.get(key))}" for key in changed]
    if fingerprint != (saved := run.record["data_fingerprint"]):
        lines.append(f"  the data's rows, labels or splits: {saved[:8]} -> {fingerprint[:8]}")
    elif not changed or (config["extend"] and all(within(key, LENGTH_KEYS) for key in changed)):
        return bool(changed)
    raise UserError(
        f"{run.path} holds a run that differs from this one:\n" + "\n".join(lines) + "\n"
        "Choose another run_dir, with init_from=DIR to start from this run's weights. "
        "If only the length differs, extend=true trains the run for longer."
    )


def _new_name(config: Config) -> str:
    """A requeued SLURM job keeps its id, so it finds its folder again."""
    if job := os.environ.get("SLURM_JOB_ID"):
        same = [item for item in flatten(config) if not within(item[0], MACHINE_KEYS)]
        return f"outputs/{config['experiment']}-job{job}-{short_hash(same)}"
    now = datetime.datetime.now()
    return f"outputs/{config['experiment']}-{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
