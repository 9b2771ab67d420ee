"""Takes a folder for a job: starts a run in it, or checks that it holds this very run.

All ranks call `claim`. Rank 0 alone writes, except that any rank records its own failure.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from .. import ranks
from ..errors import UserError, listing, setting
from ..files import locked, remove_partial_files, write_json, writing
from ..pipeline import PreparedData
from ..preprocessing.request import check_settings
from ..preprocessing.torch_dataset import TorchRows
from ..pretrained import FOLDER_KEYS, copy_description, model_folder
from ..secrets import hide
from ..signals import Stopped
from . import continuing, naming, provenance, references
from .config import Config
from .folder import FORMAT, RESULTS, RunFolder
from .raw_config import RawConfig

#: What training writes, and a run that starts over must not inherit.
TRAINING_FILES = ("history.csv", "dropped.jsonl", "tensorboard", "lineage.parquet", *RESULTS)
RUN_FILES = (
    *TRAINING_FILES,
    *FOLDER_KEYS.values(),
    "config.yaml",
    "checkpoints",
    "splits.csv",
    "data_report.json",
    "data_report.html",
)


def find_run(config: Config) -> RunFolder:
    """The job's folder, which need not exist yet. All ranks get the same."""
    return RunFolder(ranks.on_rank_zero(lambda: naming.run_dir(config)))


@contextmanager
def claim(
    run: RunFolder, config: Config, data: PreparedData, status: str = "running"
) -> Iterator[None]:
    """The folder stays locked, and its record says how the job ended."""
    fingerprint = data.fingerprint
    with ExitStack() as stack:

        def take() -> None:
            _check_nothing_is_overwritten(run, config, data)
            busy = f"Another job is running in {run.path}. Choose another run_dir."
            stack.enter_context(locked(run.path / ".lock", busy))
            remove_partial_files(run.last.parent)
            _begin(run, config, data, fingerprint, status)

        ranks.on_rank_zero(take)
        if not run.exists():
            raise UserError(f"This node cannot see {run.path}. Put run_dir on a shared disk.")
        try:
            yield
        except (Stopped, KeyboardInterrupt) as stop:
            with suppress(UserError):
                if ranks.rank() == 0 and run.record["status"] == "running":
                    run.update(status="stopped")
            if stop.args:
                folder = setting("run_dir", run.path)
                stop.args = (f"{stop} To go on, repeat the command with {folder}",)
            raise
        except BaseException as error:
            run.record_failure(ranks.rank(), f"{type(error).__name__}: {error}")
            raise


def _check_nothing_is_overwritten(run: RunFolder, config: Config, data: PreparedData) -> None:
    names = [*RUN_FILES, "splits"] if config.export_splits else RUN_FILES
    written = [(run.path / name).resolve() for name in names if (run.path / name).exists()]
    if written and not run.exists():
        raise UserError(
            f"{run.path} holds {listing(path.name for path in written)}, which a run would "
            "overwrite. Choose another run_dir."
        )
    for file in data.source.files:
        if any(file.is_relative_to(path) for path in written):
            raise UserError(f"The run would overwrite its input, {file}. Choose another run_dir.")


def _begin(
    run: RunFolder, config: Config, data: PreparedData, fingerprint: str, status: str
) -> None:
    record = run.record if run.exists() else {}
    if run.has_begun():
        extended = continuing.check_same(run, config, fingerprint)
        if status == "prepared" or (record["status"] == "finished" and not extended):
            return
        continuing.check_resumable(run)
    else:
        # A run that has begun is not checked again, since it must be able to go on as it is.
        preprocessor = data.source.preprocessor
        check_settings(preprocessor, data.settings, isinstance(preprocessor, TorchRows))
        record = _start_over(run, record)

    attempt = provenance.environment(config.trainer)
    record.setdefault("attempts", []).append(attempt)
    record.pop("error", None)
    record |= attempt | {"format": FORMAT, "status": status, "data_fingerprint": fingerprint}
    record |= {"job": config.origin.job, "has_checkpoint": run.last.exists()}
    record["data_files"] = [hide(str(file)) for file in data.source.files]
    stored, hidden = references.stored_form(config.raw, config.origin.references, record["id"])
    write_json(run.path / "run.json", record | hidden)
    run.write_config(stored)

    for key, place in FOLDER_KEYS.items():
        name = config.model.get(key)
        if name and not (run.last.exists() and (run.path / place).is_dir()):
            with writing(run.path):
                copy_description(model_folder(str(name)), run.path / place)


def _start_over(run: RunFolder, record: RawConfig) -> RawConfig:
    """Forgets an attempt that saved nothing. Its settings may have been others.

    The loggers get a new run too, as MLflow refuses to change a run's parameters.
    """
    with writing(run.path):
        for path in (run.best, *(run.path / name for name in TRAINING_FILES)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    return {"id": uuid.uuid4().hex, "attempts": record.get("attempts", [])}
