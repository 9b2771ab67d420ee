"""Implements a Task's `load_from_checkpoint`."""

from pathlib import Path
from typing import Any

from ..errors import UserError
from ..modules.arguments import rebuild
from ..modules.task import BaseTask
from . import build, storage
from .allow_list import check_code
from .config import Config
from .folder import RunFolder, run_holding
from .plain_values import ARGUMENTS
from .saved import open_config
from .storage import ENTRY


def load_task[T: BaseTask](kind: type[T], file: Path, device: Any, changes: dict[str, Any]) -> T:
    """Builds the task from its run's config, or else from the arguments in the checkpoint.

    A run's folder has the pretrained model's files too, so it works on any machine.
    """
    strict = changes.pop("strict", None) is not False
    changes.pop("weights_only", None)  # Every checkpoint is opened in that way.
    saved = storage.load(file)
    if ENTRY in saved and (folder := run_holding(file)):
        run = RunFolder(folder, file)
        config = open_config(run, {"trainer": {}}, use="export")
        # With these two sections, a Trainer can train the task further.
        sections = {name: run.config[name] for name in ("optimizer", "scheduler")}
        sections = {name: each for name, each in sections.items() if name not in changes}
        check_code(sections, run)
        arguments = build.task_arguments(Config.read(config.raw | sections), saved[ENTRY]["stats"])
    elif ARGUMENTS in saved:
        described = {k: v for k, v in saved[ARGUMENTS].items() if k not in changes}
        check_code(described, RunFolder(file))
        arguments = {name: rebuild(value) for name, value in described.items()}
    else:
        raise UserError(
            f"{file} does not say how to build its task. Load it from its run's folder."
        )
    task = kind(**arguments | changes)
    task.load_state_dict(saved["state_dict"], strict=strict)
    task.calibration = saved.get("calibration", {})
    return task.to(device) if device else task
