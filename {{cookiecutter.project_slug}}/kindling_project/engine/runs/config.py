"""The config of a training run, read once into typed sections. configs/train.yaml explains it."""

from dataclasses import dataclass, field, fields
from typing import Any, cast

from lightning_utilities import apply_to_collection
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import UserError, check_choice, escape_interpolation
from ..settings import DataSettings
from .raw_config import RawConfig


@dataclass(frozen=True)
class Section:
    """A section with a `_target_`, whose other keys are that callable's arguments."""

    name: str
    values: RawConfig | None

    def __bool__(self) -> bool:
        return self.values is not None

    def get(self, key: str, default: object = None) -> Any:
        return (self.values or {}).get(key, default)


@dataclass
class CheckpointSettings:
    monitor: str
    mode: str
    every_n_steps: int | None
    every_n_minutes: float
    keep_best: int

    def __post_init__(self) -> None:
        check_choice("checkpoint.mode", self.mode, ("auto", "min", "max"))
        if self.keep_best < 1:
            raise UserError("checkpoint.keep_best must be 1 or more.")


@dataclass
class FreezeSettings:
    #: A pattern or a list of them. OmegaConf has no type for that.
    parameters: Any
    epochs: float | None

    def __post_init__(self) -> None:
        if self.epochs is not None and (self.epochs <= 0 or not self.parameters):
            raise UserError("freeze.epochs must be above 0, and needs freeze.parameters.")


@dataclass
class AveragingSettings:
    decay: float | None

    def __post_init__(self) -> None:
        if self.decay is not None and not 0 < self.decay < 1:
            raise UserError("averaging.decay must be between 0 and 1, such as 0.99.")


@dataclass
class GpuSettings:
    varlen_attention: bool | str
    cuda_graphs: bool | str

    def __post_init__(self) -> None:
        if self.varlen_attention not in ("auto", False):
            raise UserError("gpu.varlen_attention must be auto or false.")
        if self.cuda_graphs not in ("auto", True, False):
            raise UserError("gpu.cuda_graphs must be auto, true or false.")


@dataclass
class FsdpSettings:
    across_nodes: bool
    sharded_checkpoints: bool | str

    def __post_init__(self) -> None:
        if self.sharded_checkpoints not in ("auto", True, False):
            raise UserError("fsdp.sharded_checkpoints must be auto, true or false.")


@dataclass
class EarlyStoppingSettings:
    patience: int | None


@dataclass
class AutoEpochs:
    steps: int
    least: int
    most: int


@dataclass(frozen=True)
class Origin:
    """Where the config's values came from."""

    #: A unique name for this launch, which all of its processes share.
    job: str = ""
    #: The keys and values on the command line.
    typed: dict[str, str] = field(default_factory=dict)
    #: The values that read environment variables, with those references left unresolved.
    references: RawConfig = field(default_factory=dict)
    #: Each key whose value refers to another key, with that other key.
    links: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Config:
    experiment: str
    run_dir: str | None
    seed: int
    init_from: str | None
    extend: bool
    stuck_minutes: float | str | None
    export_splits: str | None

    data: DataSettings
    checkpoint: CheckpointSettings
    early_stopping: EarlyStoppingSettings
    auto_epochs: AutoEpochs
    freeze: FreezeSettings
    averaging: AveragingSettings
    gpu: GpuSettings
    fsdp: FsdpSettings

    datamodule: Section
    preprocessor: Section
    #: This is `data.dataset`.
    dataset: Section
    task: Section
    model: Section
    loss: Section
    optimizer: Section
    scheduler: Section
    logger: Section
    trainer: Section

    origin: Origin
    #: All of the above as plain values, for storing them and for comparing them with a run's.
    raw: RawConfig = field(repr=False)

    @classmethod
    def read(cls, raw: RawConfig) -> "Config":
        sections = {
            entry.name: Section(entry.name, raw.get(entry.name))
            for entry in fields(cls)
            if entry.type is Section and entry.name != "dataset"
        }
        data = raw["data"] | {"preprocessor": raw["preprocessor"]}
        return cls(
            experiment=raw.get("experiment", ""),
            run_dir=raw["run_dir"],
            seed=raw["seed"],
            init_from=raw["init_from"],
            extend=raw["extend"],
            stuck_minutes=raw["stuck_minutes"],
            export_splits=raw["export_splits"],
            data=_typed(DataSettings, "data", data),
            checkpoint=_typed(CheckpointSettings, "checkpoint", raw["checkpoint"]),
            early_stopping=_typed(EarlyStoppingSettings, "early_stopping", raw["early_stopping"]),
            auto_epochs=_typed(AutoEpochs, "auto_epochs", raw["auto_epochs"]),
            freeze=_typed(FreezeSettings, "freeze", raw["freeze"]),
            averaging=_typed(AveragingSettings, "averaging", raw["averaging"]),
            gpu=_typed(GpuSettings, "gpu", raw["gpu"]),
            fsdp=_typed(FsdpSettings, "fsdp", raw["fsdp"]),
            dataset=Section("data.dataset", raw["data"]["dataset"]),
            origin=Origin(**raw.get("origin", {})),
            raw={name: value for name, value in raw.items() if name != "origin"},
            **sections,
        )

    def reread(self) -> None:
        """Brings the sections up to date after a change of `raw`."""
        vars(self).update(vars(self.read(self.raw)), origin=self.origin)


def _typed[T](kind: type[T], name: str, section: RawConfig) -> T:
    """Checks a section's values against the fields of a dataclass."""
    schema = OmegaConf.structured(kind)
    values = {key: section[key] for key in schema if key in section}
    # The config is resolved already, so a `${` that is left in it is plain text.
    values = apply_to_collection(values, str, escape_interpolation)
    try:
        return cast(T, OmegaConf.to_object(OmegaConf.merge(schema, values)))
    except OmegaConfBaseException as error:
        raise UserError(f"{name}.{error.full_key}: {str(error).splitlines()[0]}.") from error
