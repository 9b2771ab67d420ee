"""Brings the config of a stored run up to date, in memory. Opening a run never rewrites it."""

from .raw_config import PACKAGE, RawConfig

#: Each `_target_` that has moved within the package, with its new place.
MOVED_TARGETS = {
    "data.digits.digits": "tasks.digits.digits",
    "training.loggers.tensorboard": "engine.training.loggers.tensorboard",
    "training.loggers.wandb": "engine.training.loggers.wandb",
    "training.loggers.mlflow": "engine.training.loggers.mlflow",
}
#: Keys whose value in the config files differs from what runs did before the key existed. A run
#: that lacks such a key goes on without it, and so gets the constructor's default.
ADDED_KEYS = ("preprocessor.keep_whole",)


def migrate_config(config: RawConfig) -> RawConfig:
    config.setdefault("datamodule", {"_target_": f"{PACKAGE.name}.datamodule.DataModule"})
    for section in (config["logger"], config["data"]["dataset"]):
        for old, new in MOVED_TARGETS.items():
            if section and section.get("_target_") == f"{PACKAGE.name}.{old}":
                section["_target_"] = f"{PACKAGE.name}.{new}"
    return config
