"""Brings the config of a stored run up to date, in memory. Opening a run never rewrites it."""

from .raw_config import PACKAGE, RawConfig

#: Each `_target_` that has moved within the package, with its new place.
MOVED_TARGETS = {
    "data.digits.digits": "tasks.digits.digits",
    "training.loggers.tensorboard": "engine.training.loggers.tensorboard",
    "training.loggers.wandb": "engine.training.loggers.wandb",
    "training.loggers.mlflow": "engine.training.loggers.mlflow",
}
#: For each experiment's defaults that have changed: a key that the change added, with the keys
#: whose defaults changed along with it. A run that lacks the added key keeps its own values of
#: the others, and gets the constructor's default for the added one.
ADDED_KEYS = {
    "preprocessor.keep_whole": (),
    "task.calibrated": (),
    "model.any_size": ("task.new_lr_factor",),
    "preprocessor.rows_per_bin": (),
    "preprocessor.all_inputs": ("model._target_", "model.width", "model.dropout"),
    "model.members": (
        *("model._target_", "model.width", "model.embedding", "model.dropout", "optimizer.lr"),
        *("preprocessor.bins", "data.batch_size", "auto_epochs.steps", "early_stopping.patience"),
    ),
}


def migrate_config(config: RawConfig) -> RawConfig:
    config.setdefault("datamodule", {"_target_": f"{PACKAGE.name}.datamodule.DataModule"})
    for section in (config["logger"], config["data"]["dataset"]):
        for old, new in MOVED_TARGETS.items():
            if section and section.get("_target_") == f"{PACKAGE.name}.{old}":
                section["_target_"] = f"{PACKAGE.name}.{new}"
    return config
