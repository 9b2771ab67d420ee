"""A run's folder: its name, its lock, and the record of what was trained in it.

All ranks call these methods, and rank 0 alone writes.
"""

import datetime
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from .. import ranks
from ..errors import UserError
from ..files import read_json, write_json, write_text, writing
from ..pretrained import FOLDER_KEYS, copy_description, model_folder
from ..signals import Stopped
from . import keys, provenance, storage
from .cli import Config, short_hash
from .launch import MACHINE_KEYS
from .storage import FORMAT

#: What may differ when a run continues. The data's place may, as its fingerprint is compared.
FREE_KEYS = (
    *MACHINE_KEYS,
    "run_dir",
    "extend",
    "logger",
    "experiment",
    "export_splits",
    "checkpoint.every_n_steps",
    "checkpoint.every_n_minutes",
    "data.max_dropped",
    "data.path",
    "data.validation_path",
    "data.test_path",
    "data.dataset.path",
    "data.pair.path",
    "data.files_in",
    "data.corrections",
    "task.compile",
    "task.activation_checkpointing",
    "trainer.accumulate_grad_batches",
    "trainer.log_every_n_steps",
    "trainer.enable_progress_bar",
    "trainer.profiler",
    "trainer.enable_model_summary",
    "trainer.detect_anomaly",
    "trainer.callbacks",
)
LENGTH_KEYS = ("trainer.max_epochs", "trainer.max_steps", "auto_epochs", "early_stopping")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.last, self.best = (self.path / f"checkpoints/{name}.ckpt" for name in ("last", "best"))

    @property
    def record(self) -> dict[str, Any]:
        try:
            record = read_json(self.path / "run.json")
        except (OSError, ValueError) as error:
            raise UserError(
                f"{self.path} is not a run's folder: it has no readable run.json."
            ) from error
        if record.get("format", 0) > FORMAT:
            raise UserError(
                f"{self.path} was written by a newer version of this project. Update it."
            )
        return record

    @property
    def config(self) -> Config:
        return yaml.safe_load((self.path / "config.yaml").read_bytes())

    @property
    def entry(self) -> dict[str, Any]:
        """What this project added to the best checkpoint."""
        return storage.load(self.best, mmap=True)[storage.ENTRY]

    @property
    def stats(self) -> dict[str, Any]:
        return self.entry["stats"]

    def check_data(self, fingerprint: str, stats: dict[str, Any]) -> None:
        if (fingerprint, stats) != (self.record["data_fingerprint"], self.stats):
            raise UserError(
                f"The data or its preprocessing has changed since {self.path} was trained, so its "
                "splits are not known. Restore it, or name the rows to score with data.path."
            )

    def update(self, **values: Any) -> None:
        write_json(self.path / "run.json", self.record | values)

    @classmethod
    @contextmanager
    def hold(
        cls, config: Config, fingerprint: str, status: str = "running"
    ) -> Iterator["RunFolder"]:
        """Locks the folder for this job, and starts a run in it or checks that it is this run."""
        run = cls(ranks.once(lambda: config["run_dir"] or _new_name(config)))
        with ExitStack() as stack:
            ranks.once(lambda: run._claim(stack, config, fingerprint, status))
            if not (run.path / "run.json").exists():
                raise UserError(f"This node cannot see {run.path}. Put run_dir on a shared disk.")
            try:
                yield run
            except BaseException as error:
                stopped = isinstance(error, Stopped | KeyboardInterrupt)
                with suppress(UserError):
                    if ranks.rank() == 0 and run.record["status"] != "finished":
                        run.update(status="stopped" if stopped else "failed")
                if stopped and error.args:
                    error.args = (f"{error} To go on, repeat the command with run_dir={run.path}",)
                raise

    def _claim(self, stack: ExitStack, config: Config, fingerprint: str, status: str) -> None:
        is_run = (self.path / "run.json").exists()
        ours = ("config.yaml", "metrics.json", "history.csv", "splits.csv", "checkpoints", "model")
        if not is_run and any((self.path / name).exists() for name in ours):
            raise UserError(
                f"{self.path} holds files that a run would overwrite. Choose another run_dir."
            )
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                # The workers of a job that was just killed keep its lock for up to five seconds.
                stack.enter_context(FileLock(self.path / ".lock", timeout=7))
            except Timeout:
                raise UserError(
                    f"Another job is running in {self.path}. Choose another run_dir."
                ) from None
            config, record = provenance.without_secrets(config), self.record if is_run else {}
            if self.last.exists() or self.best.exists():
                changed = self._check_same(config, fingerprint)
                if status == "prepared" or (record["status"] == "finished" and not changed):
                    return
            record.setdefault("id", uuid.uuid4().hex)
            attempt = provenance.environment(config)
            record["attempts"] = [*record.get("attempts", []), attempt]
            write_json(
                self.path / "run.json",
                record
                | attempt
                | {"format": FORMAT, "status": status, "data_fingerprint": fingerprint},
            )
            write_text(
                self.path / "config.yaml",
                yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
            )
            for key, place in FOLDER_KEYS.items():
                if name := (config["model"] or {}).get(key):
                    copy_description(model_folder(str(name)), self.path / place)

    def _check_same(self, config: Config, fingerprint: str) -> bool:
        """Refuses any change but a new length with `extend`, and says whether there is one."""
        before, now = dict(keys.flatten(self.config)), dict(keys.flatten(config))
        changed = [
            key
            for key in before | now
            if before.get(key) != now.get(key) and not keys.within(key, FREE_KEYS)
        ]
        only_length = all(keys.within(key, LENGTH_KEYS) for key in changed)
        lines = [f"  {key}: {before.get(key)} -> {now.get(key)}" for key in changed]
        if fingerprint != (saved := self.record["data_fingerprint"]):
            lines.append(f"  the data's rows, labels or splits: {saved[:8]} -> {fingerprint[:8]}")
        elif not changed or (only_length and config["extend"]):
            return bool(changed)
        raise UserError(
            f"{self.path} holds a run that differs from this one:\n" + "\n".join(lines) + "\n"
            "Choose another run_dir, with init_from=DIR to start from this run's weights. "
            "If only the length differs, extend=true trains the run for longer."
        )


def _new_name(config: Config) -> str:
    """A requeued SLURM job keeps its id, so it finds its folder again."""
    if job := os.environ.get("SLURM_JOB_ID"):
        same = [item for item in keys.flatten(config) if not keys.within(item[0], MACHINE_KEYS)]
        return f"outputs/{config['experiment']}-job{job}-{short_hash(same)}"
    now = datetime.datetime.now()
    return f"outputs/{config['experiment']}-{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
