"""A saved run's config, data and model, made fit for this machine and for other rows.

A run's folder is treated as data: nothing in it is unpickled or interpolated.
"""

from lightning import LightningModule

from ..data.datamodule import DataModule
from ..errors import UserError
from ..pretrained import FOLDER_KEYS
from . import build, storage
from .allow_list import check_code
from .config import MACHINE_KEYS, Config, defaults
from .folder import RunFolder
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
    "hub_revision",
)


def open_config(run: RunFolder, overrides: Config) -> Config:
    """The run's config, for this machine. `overrides` has a `data` and a `trainer` section."""
    if not run.record or not run.best.exists():
        raise UserError(f"{run.path} has no checkpoints/best.ckpt yet. Train it first.")
    config: Config = run.config | {"optimizer": None, "scheduler": None, "logger": None}
    config["data"] = _data_section(config["data"], overrides["data"])
    rounds = config["trainer"]["accumulate_grad_batches"]
    config["trainer"] = overrides["trainer"] | {"accumulate_grad_batches": rounds}
    for key in config["task"].keys() & {"compile", "activation_checkpointing"}:
        config["task"][key] = False
    for section in filter(None, (config["model"], config["preprocessor"])):
        section |= {k: str(run.path / place) for k, place in FOLDER_KEYS.items() if section.get(k)}
        if "pretrained" in section:
            section["pretrained"] = False
        section.pop("attn_implementation", None)  # which can name code on the Hub
    check_code(config, run)
    return config


def _data_section(saved: Config, changes: Config) -> Config:
    reset = [key for key in saved if f"data.{key}" in MACHINE_KEYS]
    if "path" in changes:
        reset += SOURCE_KEYS
        was_text, is_text = (str(own["path"]).lower().endswith(".txt") for own in (saved, changes))
        if is_text and not was_text:  # lines of text, whose commas part nothing
            reset.append("column_names")
    kept = {key: value for key, value in saved.items() if key not in reset}
    data = _merge(defaults()["data"] | kept, changes)
    if "path" in changes and saved.get("pair") and "path" not in changes.get("pair", {}):
        data["pair"]["path"] = None
    if saved["path"] and (dataset := data["dataset"]):
        dataset |= {key: data["path"] for key, value in dataset.items() if value == saved["path"]}
        if "_args_" in dataset:
            given = dataset["_args_"]
            dataset["_args_"] = [data["path"] if item == saved["path"] else item for item in given]
    return data


def _merge(base: Config, changes: Config) -> Config:
    nested = {
        k: _merge(base[k], v)
        for k, v in changes.items()
        if isinstance(base.get(k), dict) and isinstance(v, dict)
    }
    return base | changes | nested


def open_data(config: Config, run: RunFolder) -> DataModule:
    """The data that the run was trained on, in the same splits."""
    data = build.datamodule(config)
    trained_on = run.record["data_fingerprint"], storage.load_entry(run.best)["stats"]
    if (data.fingerprint, data.prepared.stats) != trained_on:
        raise UserError(
            f"The data or its preprocessing has changed since {run.path} was trained, so its "
            "splits are not known. Restore it, or name the rows to score with data.path."
        )
    return data


def open_model(
    config: Config, run: RunFolder, module: LightningModule | None = None
) -> LightningModule:
    """The module with the best checkpoint's weights."""
    saved = storage.load(run.best, mmap=True)
    module = module or build.task(config, saved[ENTRY]["stats"])
    module.load_state_dict(saved["state_dict"])
    return module
