"""The `data` section of the config. configs/train.yaml has the defaults and the meanings."""

import codecs
import re
from dataclasses import dataclass, field
from typing import Any

from .errors import UserError, check_choice

SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclass
class SplitSettings:
    validation: float
    test: float
    seed: int
    folds: int | None
    fold: int
    by: str
    duplicates_together: bool

    def __post_init__(self) -> None:
        check_choice("data.split.by", self.by, ("random", "time"))
        if min(self.validation, self.test) < 0 or self.validation + self.test >= 1:
            raise UserError(
                "data.split.validation and data.split.test are fractions, such as 0.1. "
                "Neither may be negative, and together they must stay below 1."
            )
        if self.folds is None and self.fold:
            raise UserError("data.split.fold needs data.split.folds, the number of folds.")
        if self.folds is not None and (self.folds < 2 or not 0 <= self.fold < self.folds):
            raise UserError("data.split.folds must be 2 or more, and .fold from 0 to folds - 1.")
        if self.folds and self.by == "time":
            raise UserError("Folds would train on the future: drop data.split.folds or .by=time.")


@dataclass
class PairSettings:
    path: str | None = None
    time: str | None = None
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        if self.tolerance < 0:
            raise UserError("data.pair.tolerance is a number of seconds, 0 or more.")


@dataclass
class ReadingSettings:
    """The settings that decide which rows the sources give. They are part of the cache's key."""

    column_names: list[str] | None
    sheet: str | None
    encoding: str | None
    decimal: str | None
    day_first: bool | None
    hub_config: str | None
    hub_revision: str | None
    map: str | None
    filter: str | None
    separator: str | None
    name_pattern: str | None
    splits: dict[str, Any]

    def __post_init__(self) -> None:
        self.separator = SEPARATOR_NAMES.get(self.separator or "", self.separator)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise UserError("data.separator must be one character, or tab or space.")
        if self.decimal is not None:
            check_choice("data.decimal", self.decimal, ("point", "comma"))
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"data.encoding={self.encoding} is not known. Try cp1252.") from None


@dataclass
class DataSettings(ReadingSettings):
    # OmegaConf checks values against these types. It has no way to say "a string or a list", so
    # such fields are left unchecked.
    path: Any
    validation_path: Any
    test_path: Any
    files_in: str | None
    columns: dict[str, Any]
    subset: int | None
    max_dropped: float
    target: str
    label_separator: str | None
    label_names: Any
    merge_labels: bool
    split: SplitSettings
    overfit: bool
    sampler: str
    visit_all: bool
    batch_size: int
    num_workers: int | str
    num_proc: int | str
    pin_memory: bool | str
    streaming: bool
    stream_head: int
    replayable: bool
    cache_dir: str
    sanity_checks: bool
    eval_batch_size: int | str = "auto"
    stream_lanes: int | str = "auto"
    shared_cache: str | None = None
    # A project's train.yaml has these only if one of its tasks can use them.
    corrections: Any = None
    pair: PairSettings = field(default_factory=PairSettings)
    extra_validation: dict[str, Any] = field(default_factory=dict)
    #: The config's `preprocessor` section, which is part of the cache's keys.
    preprocessor: Any = None
    #: How a run's config described its training file. It is set when that run reads other data.
    training_file: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("data.sampler", self.sampler, ("shuffle", "balanced"))
        check_choice("data.target", self.target, ("auto", "classes", "multi_label", "regression"))
        least = {"batch_size": 1, "subset": 1, "stream_head": 1, "num_workers": 0, "num_proc": 0}
        least |= {"eval_batch_size": 1, "stream_lanes": 1}
        if self.stream_lanes != "auto" and not self.streaming:
            raise UserError("data.stream_lanes needs data.streaming=true.")
        for key, limit in least.items():
            value = getattr(self, key)
            if value not in (None, "auto") and (isinstance(value, str) or value < limit):
                raise UserError(f"data.{key}={value} must be a whole number, {limit} or more.")
        for name in self.extra_validation:
            if not re.fullmatch(r"[\w-]+", name):
                raise UserError(
                    f"data.extra_validation: use only letters, digits and _ in {name!r}."
                )
        if self.pin_memory not in (True, False, "auto"):
            raise UserError("data.pin_memory must be true, false or auto.")
