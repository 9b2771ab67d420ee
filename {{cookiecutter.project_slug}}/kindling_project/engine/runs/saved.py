"""A saved run's config, data and model, made fit for this machine and for other rows.

A run's folder is treated as data: nothing in it is unpickled, and the only references that are
resolved are those to environment variables.
"""

from contextlib import suppress
from typing import Any

from lightning import LightningModule

from ..errors import UserError
from ..files import read_json
from ..pipeline import TestRows
from ..preparation.earlier import OwnSplits
from ..pretrained import FOLDER_KEYS
from . import build, references, storage
from .allow_list import check_code
from .build import DataModule
from .changes import MODEL_SECTIONS, check_changes
from .config import Config
from .folder import RunFolder
from .raw_config import MACHINE_KEYS, RawConfig, defaults, flatten
from .storage import ENTRY

#: How the training files were found and cut down. Other files start from the defaults.
SOURCE_KEYS = (
    "path",
    "validation_path",
    "test_path",
    "files_in",
    "corrections",
    "sheet",
    "encoding",
    "filter",
    "subset",
    "overfit",
    "streaming",
    "hub_config",
    "hub_revision",
    "column_names",
    "decimal",
)
#: Stands for the path among a dataset's arguments, until the rows to predict on are known.
NEW_ROWS = "<the rows to predict on>"
#: Other names of an implementation can stand for code on the Hub.
BUILT_IN_KERNELS = ("eager", "sdpa", "grouped_mm", "batched_mm")


def open_config(run: RunFolder, overrides: RawConfig, use: str = "evaluate") -> Config:
    """The run's config for this machine, with the sections of `overrides` applied.

    To `predict` or `export`, the training data's place is left out.
    """
    if not (record := run.record) or not run.best.exists():
        raise UserError(f"{run.path} has no checkpoints/best.ckpt yet. Train it first.")
    check_changes(overrides, run.settings, record, use)
    saved, changes = run.config, overrides.get("data", {})
    config = defaults() | {name: saved[name] for name in ("seed", "experiment", *MODEL_SECTIONS)}
    config["data"] = _data_section(saved["data"], changes, use != "evaluate" or "path" in changes)
    if use == "export":
        config["data"] = defaults()["data"]
    elif config["preprocessor"] and use == "predict" and not _reads_path(saved["data"]):
        config["data"]["dataset"] = None
    micro_batches = saved["trainer"]["accumulate_grad_batches"]
    micro_batches = min(micro_batches, config["data"]["batch_size"])
    config["trainer"] = overrides["trainer"] | {"accumulate_grad_batches": micro_batches}
    for key in config["task"].keys() & {"compile", "activation_checkpointing"}:
        config["task"][key] = False
    for section in filter(None, (config["model"], config["preprocessor"])):
        section |= {k: str(run.path / place) for k, place in FOLDER_KEYS.items() if section.get(k)}
        if "pretrained" in section:
            section["pretrained"] = False
        for key in ("attn_implementation", "experts_implementation"):
            if key in section and section[key] not in BUILT_IN_KERNELS:
                del section[key]
    given = {name: overrides[name] for name in MODEL_SECTIONS if overrides.get(name)}
    config = references.restore(_merge(config, given), record, dict(flatten(overrides)))
    check_code(config, run)
    return Config.read(config)


def with_path(config: Config, path: str | None) -> Config:
    """A config that was opened to predict, with the rows to predict on."""
    data = config.raw["data"] | {"path": path, "streaming": True}
    if data["dataset"]:
        data["dataset"] = _replace(data["dataset"], NEW_ROWS, path)
    return Config.read(config.raw | {"data": data})


def _data_section(saved: RawConfig, changes: RawConfig, other_rows: bool) -> RawConfig:
    reset = [key for key in saved if f"data.{key}" in MACHINE_KEYS]
    if other_rows:
        reset += SOURCE_KEYS
    kept = {key: value for key, value in saved.items() if key not in reset}
    data = _merge(defaults()["data"] | kept, changes)
    if not other_rows:
        return data
    if saved.get("pair") and "path" not in changes.get("pair", {}):
        data["pair"]["path"] = None
    # These only settle what a new file does not show by itself.
    data["training_file"] = {
        "column_names": saved["column_names"],
        "decimal": saved["decimal"] and [saved["decimal"]],
        "was_txt": str(saved["path"]).lower().endswith(".txt"),
    }
    if _reads_path(saved):
        data["dataset"] = _replace(data["dataset"], saved["path"], changes.get("path", NEW_ROWS))
    return data


def _reads_path(data: RawConfig) -> bool:
    """Whether the section's `dataset` is given its `path` as an argument."""
    return bool(data["path"]) and _replace(data["dataset"], data["path"], None) != data["dataset"]


def _replace(value: Any, old: object, new: object) -> Any:
    if value == old:
        return new
    if isinstance(value, dict):
        return {key: _replace(item, old, new) for key, item in value.items()}
    return [_replace(item, old, new) for item in value] if isinstance(value, list) else value


def _merge(base: RawConfig, changes: RawConfig) -> RawConfig:
    nested = {
        k: _merge(base[k], v)
        for k, v in changes.items()
        if isinstance(base.get(k), dict) and isinstance(v, dict)
    }
    return base | changes | nested


def own_splits(run: RunFolder) -> OwnSplits | None:
    if not (file := run.path / "splits.csv").is_file():
        return None
    warnings = []
    with suppress(OSError, ValueError):
        warnings = read_json(run.path / "data_report.json").get("init_from", [])
    return OwnSplits(file, warnings, inherits=bool(run.config["init_from"]))


def open_data(config: Config, run: RunFolder, test_rows: TestRows = "test split") -> DataModule:
    """The data that the run was trained on, in the same splits."""
    datamodule = build.set_up(build.build_datamodule(config, own_splits(run), test_rows=test_rows))
    data = datamodule.data
    stats, now = storage.load_entry(run.best)["stats"], data.prepared.stats
    # A later release may add statistics, and word its notes on the files differently.
    same_stats = all(now.get(key) == stats[key] for key in stats.keys() - {"notes", "dialect"})
    if not (same_stats and run.was_trained_on(data.fingerprint)):
        raise UserError(
            f"The data or its preprocessing has changed since {run.path} was trained, so its "
            "splits are not known. Restore it, or name the rows to score with data.path."
        )
    return datamodule


def open_model(
    config: Config, run: RunFolder, module: LightningModule | None = None
) -> LightningModule:
    """The module with the best checkpoint's weights."""
    saved = storage.load(run.best, mmap=True)
    module = module or build.build_task(config, saved[ENTRY]["stats"])
    module.load_state_dict(saved["state_dict"])
    return module
