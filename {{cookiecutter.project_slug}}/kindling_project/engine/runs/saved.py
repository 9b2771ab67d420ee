"""Opens a saved run's config, data and model, and adapts them to this machine and to new rows.

A run's folder is treated as data: nothing in it is unpickled, and the only references that are
resolved are those to environment variables.
"""

from contextlib import suppress

from ..errors import UserError, check_choice
from ..files import read_json
from ..pipeline import TestRows
from ..preparation.earlier import OwnSplits
from ..preprocessing.targets import Target
from ..pretrained import FOLDER_KEYS, has_weights, model_folder
from . import build, references, storage
from .allow_list import check_code
from .build import DataModule
from .changes import MODEL_SECTIONS, check_changes
from .config import Config
from .folder import RunFolder
from .raw_config import MACHINE_KEYS, RawConfig, defaults, flatten

#: The `data` keys that locate, parse and filter the training files. For other files they are reset.
SOURCE_KEYS = (
    "path",
    "validation_path",
    "test_path",
    "extra_validation",
    "files_in",
    "corrections",
    "sheet",
    "separator",
    "encoding",
    "filter",
    "subset",
    "overfit",
    "streaming",
    "stream_lanes",
    "hub_config",
    "hub_revision",
    "column_names",
    "decimal",
)
#: A placeholder for the path among a dataset's arguments, until the rows to predict on are known.
NEW_ROWS = "<the rows to predict on>"
#: The attention and expert kernels that a run may name. Other names can load code from the Hub.
BUILT_IN_KERNELS = ("eager", "sdpa", "grouped_mm", "batched_mm")


def open_config(run: RunFolder, overrides: RawConfig, use: str = "evaluate") -> Config:
    """Returns the run's config for this machine, with the sections of `overrides` applied.

    If `use` is "predict" or "export", the paths of the training data are left out.
    """
    record = run.record
    if not record or not run.weights.exists():
        raise UserError(f"{run.name} has no checkpoints/best.ckpt yet. Train it first.")
    check_changes(overrides, run.settings, record, use)
    saved = run.config
    config = defaults() | {name: saved[name] for name in ("seed", "experiment", *MODEL_SECTIONS)}
    config["gpu"] = saved.get("gpu", config["gpu"])

    data_changes = overrides.get("data", {})
    if overrides.get("seed") is not None:
        config["seed"] = overrides["seed"]
    other_rows = use != "evaluate" or "path" in data_changes
    config["data"] = _data_section(saved["data"], data_changes, other_rows)
    if "batch_size" in data_changes:  # No training follows, so it can only mean these batches.
        config["data"]["eval_batch_size"] = data_changes.get(
            "eval_batch_size", data_changes["batch_size"]
        )
    if use == "export":
        config["data"] = defaults()["data"]
    elif config["preprocessor"] and use == "predict" and not _reads_path(saved["data"]):
        config["data"]["dataset"] = None

    if record.get("own_loaders") and "path" in data_changes:
        config["datamodule"] = _with_new_path(saved, data_changes["path"])

    micro_batches = saved["trainer"]["accumulate_grad_batches"]
    if micro_batches == "auto":
        micro_batches = record.get("micro_batches", 1)
    micro_batches = min(micro_batches, config["data"]["batch_size"])
    check_choice("trainer.strategy", overrides["trainer"].get("strategy", "auto"), ("auto", "fsdp"))
    config["trainer"] = overrides["trainer"] | {"accumulate_grad_batches": micro_batches}
    for key in config["task"].keys() & {"compile", "activation_checkpointing"}:
        config["task"][key] = False
    for name in ("model", "preprocessor"):
        if config[name]:
            _use_saved_model(config[name], run)

    if base := record.get("base_model"):
        overrides = _use_base_model(config, base, overrides)

    model_changes = {name: overrides[name] for name in MODEL_SECTIONS if overrides.get(name)}
    config = references.restore(_merge(config, model_changes), record, dict(flatten(overrides)))
    for key in ("threshold", "top_k"):
        if overrides.get(key) is not None:
            config["task"][key] = overrides[key]
    check_code(config, run)
    return Config.read(config)


def _with_new_path(saved: RawConfig, path: str) -> object:
    """Gives another path to a data module of the user's, if it got data.path in training."""
    if not saved["data"]["path"]:
        raise UserError(
            "This run's data module does not read data.path, so it takes no input or path. Set "
            "its own argument instead, as datamodule.KEY=VALUE."
        )
    return _replace(saved["datamodule"], saved["data"]["path"], path)


def _use_saved_model(section: RawConfig, run: RunFolder) -> None:
    """Points a section at the run's copy of the model's files, so that nothing is downloaded."""
    for key, subfolder in FOLDER_KEYS.items():
        if section.get(key):
            section[key] = str(run.path / subfolder)
    if "pretrained" in section:
        section["pretrained"] = False
    for key in ("attn_implementation", "experts_implementation"):
        if key in section and section[key] not in BUILT_IN_KERNELS:
            del section[key]


def _use_base_model(config: RawConfig, base: RawConfig, overrides: RawConfig) -> RawConfig:
    """Points a LoRA run at its base's weights. Returns the overrides without `model.name`."""
    changes = dict(overrides.get("model") or {})
    name = changes.pop("name", None)
    try:
        folder = model_folder(name) if name else model_folder(base["name"], base["revision"])
        if not has_weights(folder):
            raise UserError(f"{folder} has no weights.")
    except UserError as error:
        raise UserError(
            f"This run holds only LoRA adapters, and needs its base model {base['name']}. If that "
            f"has moved, add model.name=FOLDER. {error}"
        ) from error
    config["model"] |= {"pretrained": True, "base_weights": str(folder)}
    return overrides | {"model": changes}


def with_path(config: Config, path: str | None) -> Config:
    """Returns a config that was opened for predicting, with the path of the rows filled in."""
    data = config.raw["data"] | {"path": path, "streaming": True}
    if data["dataset"]:
        data["dataset"] = _replace(data["dataset"], NEW_ROWS, path)
    return Config.read(config.raw | {"data": data})


def _data_section(saved: RawConfig, changes: RawConfig, other_rows: bool) -> RawConfig:
    """Returns the `data` section for reading the training data again, or for `other_rows`."""
    reset = [key for key in saved if f"data.{key}" in MACHINE_KEYS]
    if other_rows:
        reset += SOURCE_KEYS
    kept = {key: value for key, value in saved.items() if key not in reset}
    data = _merge(defaults()["data"] | kept, changes)
    if not other_rows:
        return data
    if saved.get("pair") and "path" not in changes.get("pair", {}):
        data["pair"]["path"] = None
    # The training file's dialect is only a fallback, for what a new file leaves ambiguous.
    data["training_file"] = {
        "column_names": saved["column_names"],
        "decimal": saved["decimal"] and [saved["decimal"]],
        "was_txt": str(saved["path"]).lower().endswith(".txt"),
    }
    if _reads_path(saved):
        data["dataset"] = _replace(data["dataset"], saved["path"], changes.get("path", NEW_ROWS))
    return data


def _reads_path(data: RawConfig) -> bool:
    """Says whether `data.dataset` gets `data.path` as one of its arguments."""
    return bool(data["path"]) and _replace(data["dataset"], data["path"], None) != data["dataset"]


def _replace(value: object, old: object, new: object) -> object:
    """Returns `value` with `old` replaced by `new` at any depth."""
    if value == old:
        return new
    if isinstance(value, dict):
        return {key: _replace(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace(item, old, new) for item in value]
    return value


def _merge(base: RawConfig, changes: RawConfig) -> RawConfig:
    merged = base | changes
    for key, value in changes.items():
        if isinstance(base.get(key), dict) and isinstance(value, dict):
            merged[key] = _merge(base[key], value)
    return merged


def own_splits(run: RunFolder) -> OwnSplits | None:
    """Returns the splits that the run has stored, if it has any."""
    file = run.path / "splits.csv"
    if not file.is_file():
        return None
    warnings = []
    with suppress(OSError, ValueError):
        warnings = read_json(run.path / "data_report.json").get("init_from", [])
    lanes = run.record.get("stream_lanes", 1)
    return OwnSplits(file, warnings, bool(run.config["init_from"]), lanes)


def open_data(config: Config, run: RunFolder, test_rows: TestRows = "test split") -> DataModule:
    """Returns a data module with the data that the run was trained on, in the same splits."""
    datamodule = build.set_up(build.build_datamodule(config, own_splits(run), test_rows=test_rows))
    data = build.data_of(datamodule)
    stats = data.stats
    saved_stats = storage.load_entry(run.weights)["stats"]
    # A later release may add statistics, and word its notes on the files differently.
    compared = saved_stats.keys() - {"notes", "dialect"}
    same_stats = all(_agrees(stats.get(key), saved_stats[key], key) for key in compared)
    if not (same_stats and run.was_trained_on(data.fingerprint)):
        raise UserError(
            f"The data or its preprocessing has changed since {run.name} was trained, so its "
            "splits are not known. Restore it, or name the rows to score with data.path."
        )
    return datamodule


def _agrees(value: object, saved: object, key: str) -> bool:
    if key == "target" and isinstance(value, dict) and isinstance(saved, dict):
        return Target(**value) == Target(**saved)  # The saved one may lack newer fields.
    return value == saved
