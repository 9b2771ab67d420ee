"""The config as a plain dictionary, where its files are, and which keys may change in a run."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

RawConfig = dict[str, Any]

PACKAGE = Path(__file__).parents[2]
#: The folder of the scripts, configs and samples. A wheel carries them inside the package.
ROOT = PACKAGE.parent if (PACKAGE.parent / "configs/train.yaml").is_file() else PACKAGE / "_project"
CONFIGS = ROOT / "configs"

#: Settings that suit a run to a machine. They do not change what is trained.
MACHINE_KEYS = (
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.strategy",
    "fsdp",
    "data.num_workers",
    "data.num_proc",
    "data.pin_memory",
    "data.cache_dir",
    "data.shared_cache",
    "datamodule.num_workers",
    "datamodule.persistent_workers",
    "datamodule.pin_memory",
)
#: The keys that may change when a run resumes. The data may move, as its fingerprint is compared.
FREE_KEYS = (
    *MACHINE_KEYS,
    "run_dir",
    "extend",
    "stuck_minutes",
    "logger",
    "experiment",
    "export_splits",
    "checkpoint.every_n_steps",
    "checkpoint.every_n_minutes",
    "data.eval_batch_size",
    "data.max_dropped",
    "data.sanity_checks",
    "data.encoding",
    "data.separator",
    "data.path",
    "data.validation_path",
    "data.test_path",
    "data.dataset.path",
    "data.pair.path",
    "data.files_in",
    "data.corrections",
    "gpu",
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
#: The further keys that may change with `extend=true`.
LENGTH_KEYS = ("trainer.max_epochs", "trainer.max_steps", "auto_epochs", "early_stopping")
#: Runs that differ only in these are repeats of one setting.
REPEATS = ("seed", "data.split.fold", "data.split.seed")


def defaults() -> RawConfig:
    """Returns the values in train.yaml itself, without those of the config groups."""
    config = yaml.safe_load((CONFIGS / "train.yaml").read_bytes())
    del config["defaults"]
    return config


def flatten(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of a nested config with its dotted key."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def within(key: str, sections: tuple[str, ...]) -> bool:
    """Says whether a dotted key is one of `sections`, or lies inside one of them."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def short_hash(value: object) -> str:
    return hashlib.sha256(os.fsencode(repr(value))).hexdigest()[:8]
