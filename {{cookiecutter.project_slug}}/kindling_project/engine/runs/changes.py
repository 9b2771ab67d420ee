"""Which settings may be changed when a saved run is opened. Any other would have no effect."""

from ..errors import UserError, suggestion
from .raw_config import RawConfig, defaults, flatten, within

#: The sections that describe what was trained. A secret in them may have to be given again.
MODEL_SECTIONS = ("datamodule", "task", "model", "preprocessor", "loss")
#: The `task` keys that only training reads.
TRAINING_ONLY = ("new_lr_factor", "label_smoothing", "activation_checkpointing")

_READING = """columns column_names sheet encoding decimal day_first hub_config hub_revision files_in
    pair map filter dataset batch_size cache_dir"""
_SCORING = """path validation_path test_path subset corrections max_dropped streaming num_workers
    num_proc pin_memory"""
#: The `data` keys that each use of a run reads.
DATA_KEYS = {
    "export": [],
    "predict": _READING.split(),
    "evaluate": _READING.split() + _SCORING.split(),
}


def check_changes(changes: RawConfig, stored: RawConfig, record: RawConfig, use: str) -> None:
    """`stored` is the run's flattened config, and `use` is a key of DATA_KEYS."""
    honoured = [f"data.{key}" for key in DATA_KEYS[use]]
    if use == "evaluate" and "data.columns.objects" in stored:  # YOLO files number their classes
        honoured.append("data.label_names")
    known = {key for key, _ in flatten(defaults())}
    sections = {name: changes[name] for name in (*MODEL_SECTIONS, "data") if changes.get(name)}
    for key, value in flatten(sections):
        given_again = key in record["masked"] or key in record["from_environment"]
        if given_again or within(key, tuple(honoured)) or (key in stored and stored[key] == value):
            continue
        section, _, name = key.partition(".")
        if section == "task" and use != "export" and not name.startswith(("_", *TRAINING_ONLY)):
            continue  # the task's constructor says whether it has this argument
        if key in ("data.num_workers", "data.num_proc", "data.pin_memory") and not value:
            continue
        if key not in stored and key not in known:
            hint = suggestion(key, [*honoured, *(own for own in stored if own.startswith("task."))])
            raise UserError(f"Unknown key {key}. {hint}")
        remedy = "Give the rows as input=PATH." if key.endswith("path") else "Leave it out."
        raise UserError(f"{key} has no effect when you {use} with a trained run. {remedy}")
