"""Claims a folder for a job: starts a run in it, or checks that it holds the same run.

All ranks call `claim`. Rank 0 alone writes, except that any rank records its own failure.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from .. import ranks
from ..errors import UserError, listing, setting
from ..files import locked, remove_partial_files, write_json, writing
from ..ordinary.datamodule import LoaderData
from ..pipeline import PreparedData
from ..preprocessing.request import check_settings
from ..preprocessing.torch_dataset import TorchRows
from ..pretrained import FOLDER_KEYS, copy_description, describe_base, model_folder
from ..remote.bucket import is_address
from ..secrets import hide
from ..signals import Stopped
from ..terminal import say
from . import continuing, naming, provenance, references, storage
from .code import change_warning, record_code
from .config import Config
from .folder import FORMAT, RESULTS, RunFolder, RunRecord, remove_shards
from .remote_run import open_remote

#: The files that training writes. They are removed when a run starts over.
TRAINING_FILES = (
    "history.csv",
    "precomputed.safetensors",
    "dropped.jsonl",
    "tensorboard",
    "lineage.parquet",
    *RESULTS,
)
RUN_FILES = (
    *TRAINING_FILES,
    *FOLDER_KEYS.values(),
    "config.yaml",
    "checkpoints",
    "code",
    "splits.csv",
    "data_report.json",
    "data_report.html",
)


@contextmanager
def find_run(config: Config) -> Iterator[RunFolder]:
    """Yields the job's folder, which need not exist yet. All ranks get the same one."""
    path = ranks.on_rank_zero(lambda: naming.run_dir(config))
    with open_remote(path) if is_address(path) else nullcontext(RunFolder(path)) as run:
        continuing.keep_earlier_defaults(run, config)
        yield run


@contextmanager
def claim(
    run: RunFolder, config: Config, data: PreparedData | LoaderData, status: str = "running"
) -> Iterator[None]:
    """Locks the folder for a `with` block, and records in run.json if the job stops or fails."""
    fingerprint = data.fingerprint
    if isinstance(data, PreparedData) and len(set(ranks.all_gather(fingerprint))) > 1:
        raise UserError("The nodes have read different data. Give each the same files.")
    with ExitStack() as stack:

        def take() -> None:
            _check_nothing_is_overwritten(run, config, _input_files(data))
            busy = f"Another job is running in {run.path}. Choose another run_dir."
            stack.enter_context(locked(run.path / ".lock", busy))
            remove_partial_files(run.last.parent)
            _begin(run, config, data, fingerprint, status)
            run.back_up(wait=True)

        ranks.on_rank_zero(take)
        if not run.address and not run.exists():
            raise UserError(
                f"This node cannot see {run.path}. Put run_dir on a shared disk or in a bucket."
            )
        try:
            yield
        except (Stopped, KeyboardInterrupt) as stop:
            with suppress(UserError):
                if ranks.rank() == 0 and run.record["status"] == "running":
                    run.update(status="stopped")
            if stop.args:
                folder = setting("run_dir", run.name)
                stop.args = (f"{stop} To go on, repeat the command with {folder}",)
            raise
        except BaseException as error:
            run.record_failure(ranks.rank(), f"{type(error).__name__}: {error}")
            raise


def _input_files(data: PreparedData | LoaderData) -> list[Path]:
    return data.source.files if isinstance(data, PreparedData) else []


def _check_nothing_is_overwritten(run: RunFolder, config: Config, inputs: list[Path]) -> None:
    names = [*RUN_FILES, "splits"] if config.export_splits else RUN_FILES
    written = [(run.path / name).resolve() for name in names if (run.path / name).exists()]
    if written and not run.exists():
        raise UserError(
            f"{run.name} holds {listing(path.name for path in written)}, which a run would "
            "overwrite. Choose another run_dir."
        )
    for file in inputs:
        if any(file.is_relative_to(path) for path in written):
            raise UserError(f"The run would overwrite its input, {file}. Choose another run_dir.")


def _begin(
    run: RunFolder, config: Config, data: PreparedData | LoaderData, fingerprint: str, status: str
) -> None:
    record = run.record if run.exists() else {}
    if run.has_begun():
        extended = continuing.check_same(run, config, fingerprint)
        if status == "prepared" or (record["status"] == "finished" and not extended):
            return
        continuing.check_resumable(run)
    else:
        # Only a new run's settings are checked. One that has begun must be able to resume as it is.
        if isinstance(data, PreparedData):
            preprocessor = data.source.preprocessor
            check_settings(preprocessor, data.settings, isinstance(preprocessor, TorchRows))
        record = _start_over(run, record)

    attempt = provenance.environment(config.trainer)
    attempts = record.setdefault("attempts", [])
    step = storage.load_entry(run.last)["step"] if run.last.exists() else None
    code = record_code(run, attempts, step)
    if code["changed_code"]:
        say(f"Warning: {change_warning(code)}")
    attempts.append(attempt | code)
    record.pop("error", None)
    record |= attempt | {"format": FORMAT, "status": status, "data_fingerprint": fingerprint}
    record |= {"job": config.origin.job, "has_checkpoint": run.last.exists()}
    record["data_files"] = [hide(str(file)) for file in _input_files(data)]
    record["own_loaders"] = isinstance(data, LoaderData)
    if isinstance(data, PreparedData) and data.source.lanes:
        record["stream_lanes"] = data.source.lanes.count
    if config.model.get("lora_rank") and config.model.get("pretrained", True):
        base = describe_base(str(config.model.get("name")))
        # A run that began with the whole model in its checkpoints goes on in that way.
        if not run.last.exists() or record.get("base_model", {}).get("digest") == base["digest"]:
            record["base_model"] = base
    stored, secret_entries = references.stored_form(
        config.raw, config.origin.references, record["id"]
    )
    write_json(run.path / "run.json", record | secret_entries)
    run.write_config(stored)

    for key, subfolder in FOLDER_KEYS.items():
        name = config.model.get(key)
        if name and not (run.last.exists() and (run.path / subfolder).is_dir()):
            with writing(run.path):
                copy_description(model_folder(str(name)), run.path / subfolder)


def _start_over(run: RunFolder, record: RunRecord) -> RunRecord:
    """Clears an earlier attempt that saved no progress, since its settings may have been different.

    The new id gives the loggers a new run too, as MLflow refuses to change a run's parameters.
    """
    with writing(run.path):
        run.keep_steps([])
        remove_shards(run.best)
        for path in (run.best, *(run.path / name for name in TRAINING_FILES)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    return {"id": uuid.uuid4().hex, "attempts": record.get("attempts", [])}
