"""What a run's folder holds. Reading it needs no torch, so that compare.py starts at once."""

import csv
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError, listing, nearest
from ..files import local_path, read_json, write_json, write_text
from ..remote.bucket import Bucket, is_address
from ..remote.mirror import Mirror
from ..secrets import MASK, hide
from .migrations import migrate_config
from .raw_config import RawConfig, flatten

#: The version of run folders and checkpoints. Raise it when an older release would misread them.
FORMAT = 2
#: The files that describe best.ckpt, and so are removed when it is replaced.
RESULTS = ("metrics.json", "evaluation.json", "report.html")

#: The contents of run.json: the run's status, its data's fingerprint and how it was made.
RunRecord = dict[str, Any]


class RunFolder:
    def __init__(
        self, path: str | Path, weights: Path | None = None, address: str | None = None
    ) -> None:
        self.path = local_path("run_dir", path)
        #: The folder in object storage that `path` is a copy of, if there is one.
        self.address = address
        #: What the user calls the folder.
        self.name = address or str(self.path)
        self.last = self.path / "checkpoints/last.ckpt"
        self.best = self.path / "checkpoints/best.ckpt"
        #: The checkpoint to evaluate, to predict with or to export.
        self.weights = weights or self.best

    def back_up(self, wait: bool = False) -> None:
        """Starts to upload a run in object storage, and with `wait` also finishes. Rank 0 does."""

    def share(self, checkpoint: Path) -> None:
        """Gives the nodes that have their own disk the run's files. All ranks call it."""

    def send_shards(self, files: list[Path], folder: Path) -> None:
        """Uploads this rank's files for a checkpoint's `folder`, if rank 0 cannot see them."""

    def publish(self, name: str) -> None:
        """Uploads a file that a command has added to its copy of the run."""
        if self.address:
            Bucket(self.address).upload(self.path / name, name)

    def at_step(self, step: int) -> Path:
        return self.path / f"checkpoints/step-{step}.ckpt"

    def keep_steps(self, steps: list[int]) -> None:
        """Removes the checkpoints of `at_step` for all other steps."""
        kept = list(map(self.at_step, steps))
        for file in self.last.parent.glob("step-*.ckpt"):
            if re.fullmatch(r"step-\d+", file.stem) and file not in kept:
                file.unlink()
                remove_shards(file)

    def exists(self) -> bool:
        return (self.path / "run.json").exists()

    def has_begun(self) -> bool:
        """Says whether training has saved its progress here, even if the checkpoint is now gone."""
        return self.last.exists() or (self.exists() and self.record["has_checkpoint"])

    def was_trained_on(self, fingerprint: str) -> bool:
        """Compares data fingerprints. Format 1 stored only the first part for a torch Dataset."""
        return self.record["data_fingerprint"] in (fingerprint, fingerprint.partition("-")[0])

    @property
    def record(self) -> RunRecord:
        try:
            record = read_json(self.path / "run.json")
        except (OSError, ValueError) as error:
            others = {file.parent.name for file in self.path.parent.glob("*/run.json")}
            close = nearest(self.path.name, others - {self.path.name})
            hint = f" Did you mean {self.path.with_name(close)}?" if close else ""
            raise UserError(
                f"{self.name} is not a run's folder: it has no readable run.json.{hint}"
            ) from error
        check_version(record, self.path)
        return self._from_format_1(record) if record.get("format", 0) < 2 else record

    def _from_format_1(self, record: RunRecord) -> RunRecord:
        """Adds the entries that format 1 lacks.

        That format resolved every environment variable, and did not list the values that it masked.
        """
        settings = self.settings if (self.path / "config.yaml").exists() else {}
        masked = [key for key, value in settings.items() if MASK in str(value)]
        saved = self.best.exists() or (self.path / "metrics.json").exists()
        added = {
            "masked": masked,
            "from_environment": {},
            "data_files": [],
            "has_checkpoint": saved,
        }
        return added | record

    def update(self, **values: object) -> None:
        write_json(self.path / "run.json", self.record | values)

    def record_failure(self, rank: int | None, message: str, overrule: bool = False) -> None:
        """Records the first failure only, since the other ranks fail as a result of it.

        With `overrule`, it replaces a failure that is recorded already.
        """
        with suppress(UserError):
            status = self.record["status"]
            if status in ("running", "prepared") or (overrule and status == "failed"):
                self.update(status="failed", error={"rank": rank, "message": hide(message[:2000])})

    def write_config(self, config: RawConfig) -> None:
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", text)
        self.settings = dict(flatten(config))

    @property
    def config(self) -> RawConfig:
        return migrate_config(yaml.safe_load((self.path / "config.yaml").read_bytes()))

    @cached_property
    def settings(self) -> RawConfig:
        """Returns the config as a flat dictionary with dotted keys."""
        return dict(flatten(self.config))

    @cached_property
    def scores(self) -> dict[str, float]:
        return read_json(self.path / "metrics.json")

    @property
    def history(self) -> list[dict[str, float]]:
        path = self.path / "history.csv"
        if not path.exists():
            return []
        with path.open(newline="", encoding="utf-8") as file:
            return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def open_run(path: str | Path, checkpoint: str | None = None) -> RunFolder:
    """Takes a run's folder and the name of one of its checkpoints, or a checkpoint's own path."""
    if is_address(path):
        address = str(path)
        if address.endswith(".ckpt") and not checkpoint:
            address, _, checkpoint = address.rsplit("/", 2)
        mirror = Mirror(address, "reading")
        mirror.fetch(partial(needed_with, checkpoint or "best"))
        run = RunFolder(mirror.folder, address=address)
        run.weights = open_run(run.path, checkpoint).weights
        return run
    run = RunFolder(path)
    if run.path.is_file():
        if checkpoint or not (folder := run_holding(run.path)):
            raise UserError(f"{path} is a file. Give a run's folder, or a checkpoint within one.")
        return RunFolder(folder, run.path)
    if not checkpoint or not run.record:
        return run
    files = sorted(run.path.glob("*/*.ckpt"))
    for file in files:
        is_own = file.resolve() == Path(checkpoint).resolve()
        if is_own or checkpoint in (file.stem, file.name, file.relative_to(run.path).as_posix()):
            return RunFolder(path, file)
    names = listing([file.stem for file in files], 20)
    raise UserError(f"{path} has no checkpoint {checkpoint!r}. It has: {names}.")


def remove_shards(checkpoint: Path, but: str | None = None) -> None:
    """Removes the folders of a checkpoint file's earlier contents."""
    pattern = re.escape(checkpoint.stem) + r"\.[0-9a-f]{12}\.shards"
    for folder in checkpoint.parent.glob("*.shards"):
        if folder.name != but and re.fullmatch(pattern, folder.name):
            shutil.rmtree(folder)


def needed_with(checkpoint: str, name: str) -> bool:
    """Says whether a run's file is needed for using one checkpoint. The others are large."""
    stem = Path(checkpoint).name.removesuffix(".ckpt")
    if re.search(r"\.ckpt$|\.shards/", name):
        return bool(re.search(rf"(^|/){re.escape(stem)}\.(ckpt$|\w+\.shards/)", name))
    return not name.startswith(("tensorboard/", "wandb/"))


@contextmanager
def folder_of_runs(path: str, checkpoint: str = "") -> Iterator[Path]:
    """Yields a local folder. For one in object storage, files written in it are uploaded."""
    if not is_address(path):
        yield local_path("run_dir", path)
        return
    mirror = Mirror(path, "reading")
    mirror.fetch(partial(needed_with, checkpoint))
    with mirror.uploading_changes() as folder:
        yield folder


def run_holding(checkpoint: Path) -> Path | None:
    """Returns the folder of the run that a checkpoint belongs to, unless it has been moved."""
    folder = checkpoint.absolute().parent.parent
    return folder if (folder / "run.json").is_file() else None


def check_version(record: RunRecord, path: Path) -> None:
    if record.get("format", 0) > FORMAT:
        raise UserError(f"{path} was written by a newer version of this project. Update it.")


def finished_runs(folder: Path) -> tuple[list[RunFolder], list[RunFolder]]:
    """Returns the finished runs in or under `folder`, and the unfinished or unreadable ones."""
    finished, others = [], []
    for run in (RunFolder(file.parent) for file in sorted(folder.rglob("run.json"))):
        try:
            status = run.record["status"]
            # Reading the settings and the scores raises an error if their files are damaged.
            if status == "finished" and run.settings and run.scores is not None:
                finished.append(run)
            elif status != "prepared":
                others.append(run)
        except (UserError, OSError, ValueError, KeyError, yaml.YAMLError):
            others.append(run)
    if not finished:
        raise UserError(f"{folder} holds no finished run. Give a run's or a sweep's folder.")
    return finished, others
