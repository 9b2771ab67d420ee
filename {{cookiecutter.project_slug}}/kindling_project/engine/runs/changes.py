"""Checks the overrides for a saved run, and refuses those that would have no effect."""

from ..errors import UserError, suggestion
from .folder import RunRecord
from .raw_config import RawConfig, defaults, flatten, within

#: The sections that describe what was trained. A secret in them may have to be given again.
MODEL_SECTIONS = ("datamodule", "task", "model", "preprocessor", "loss")
#: The `task` keys that only training reads.
TRAINING_ONLY = (
    "new_lr_factor",
    "layer_decay",
    "scheduler_interval",
    "label_smoothing",
    "calibrated",
    "activation_checkpointing",
)

_READING = """columns column_names sheet encoding decimal day_first hub_config hub_revision files_in
    separator name_pattern pair map filter dataset batch_size eval_batch_size cache_dir"""
_SCORING = """path validation_path test_path subset corrections max_dropped streaming num_workers
    num_proc pin_memory splits shared_cache"""
#: The `data` keys that each use of a run reads.
DATA_KEYS = {
    "export": [],
    "predict": _READING.split(),
    "evaluate": _READING.split() + _SCORING.split(),
}


def check_changes(changes: RawConfig, stored: RawConfig, record: RunRecord, use: str) -> None:
    """Refuses each override that `use`, which is a key of DATA_KEYS, would ignore.

    `stored` is the run's flattened config, and `record` is its run.json.
    """
    honoured = [f"data.{key}" for key in DATA_KEYS[use]]
    if record.get("own_loaders") and use != "export":
        honoured = ["data.path", "data.num_workers", "data.pin_memory", "datamodule"]
    # YOLO annotations give classes as numbers, so other files may need their own label_names.
    if use == "evaluate" and "data.columns.objects" in stored:
        honoured.append("data.label_names")
    if record.get("base_model"):
        honoured.append("model.name")
    known = {key for key, _ in flatten(defaults())}
    sections = {name: changes[name] for name in (*MODEL_SECTIONS, "data") if changes.get(name)}
    for key, value in flatten(sections):
        given_again = key in record["masked"] or key in record["from_environment"]
        is_unchanged = key in stored and stored[key] == value
        if given_again or is_unchanged or within(key, tuple(honoured)):
            continue
        section, _, name = key.partition(".")
        if section == "task" and use != "export" and not name.startswith(("_", *TRAINING_ONLY)):
            continue  # The key is checked later, against the arguments of the task's constructor.
        if key in ("data.num_workers", "data.num_proc", "data.pin_memory") and not value:
            continue
        if key not in stored and key not in known:
            task_keys = [other for other in stored if other.startswith("task.")]
            hint = suggestion(key, [*honoured, *task_keys])
            raise UserError(f"Unknown key {key}. {hint}")
        remedy = "Give the rows as input=PATH." if key.endswith("path") else "Leave it out."
        raise UserError(f"{key} has no effect when you {use} with a trained run. {remedy}")
