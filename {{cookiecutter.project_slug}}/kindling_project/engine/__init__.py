"""The engine's whole interface. README.md in this folder describes it.

The rest of the project imports only these names, and the namespaces `classification`, `hub`,
`text`, `vision`, `detection`, `masks`, `audio`, `series` and `tables`. Each name is imported when
it is first used, so that `--help` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .batches.loader import DataLoader
    from .commands.cli import compose, main, run_command
    from .commands.notebook import train
    from .errors import UserError
    from .modules.muon import Muon
    from .modules.outputs import Outputs
    from .modules.task import BaseTask
    from .pipeline import DataPipeline, PreparedData
    from .preprocessing.mapping import MapPreprocessor
    from .preprocessing.preprocessor import Preprocessor
    from .preprocessing.rows import Columns, Rows, Stats
    from .preprocessing.targets import Target
    from .run import Run
    from .runs.build import build_datamodule, build_task
    from .runs.config import Config
    from .runs.trained import TrainedModel
    from .settings import ReadingSettings
    from .sources.base import Reader, Request
    from .sources.decoding import read_text

_MODULES = {
    # For the scripts and for notebooks
    "main": "commands.cli",
    "run_command": "commands.cli",
    "compose": "commands.cli",
    "train": "commands.notebook",
    "Config": "runs.config",
    "Run": "run",
    "build_datamodule": "runs.build",
    "build_task": "runs.build",
    "TrainedModel": "runs.trained",
    # For the data module
    "DataPipeline": "pipeline",
    "PreparedData": "pipeline",
    "DataLoader": "batches.loader",
    # For preprocessors
    "Preprocessor": "preprocessing.preprocessor",
    "MapPreprocessor": "preprocessing.mapping",
    "Rows": "preprocessing.rows",
    "Columns": "preprocessing.rows",
    "Stats": "preprocessing.rows",
    # For readers of further file formats
    "Reader": "sources.base",
    "Request": "sources.base",
    "ReadingSettings": "settings",
    "read_text": "sources.decoding",
    # For tasks
    "BaseTask": "modules.task",
    "Outputs": "modules.outputs",
    "Muon": "modules.muon",
    "Target": "preprocessing.targets",
    "UserError": "errors",
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any name.
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"The engine has no public name {name!r}.")
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
