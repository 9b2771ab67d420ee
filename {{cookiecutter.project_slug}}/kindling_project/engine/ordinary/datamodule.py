"""Wraps an ordinary LightningDataModule, so that its loaders follow the run.

Its code sees a single device, and each of its loaders' batches is a global batch. The result
therefore does not depend on the number of devices.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning import LightningDataModule, LightningModule
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden

from .. import ranks
from ..batches.batch import Shard
from ..errors import UserError
from ..fingerprints import digest
from ..modules.task import BaseTask
from ..pipeline import Batching
from ..preprocessing.rows import Stats
from ..seeding import TRANSFER_HOOKS, seed_globals
from ..settings import DataSettings
from .inspection import Inspection, inspect_loader, options
from .planned import can_plan, planned
from .replayed import ReplayedLoader
from .splitting import Layout


@dataclass(frozen=True)
class LoaderData:
    """What is known of an ordinary data module's data. It takes the place of a PreparedData."""

    batching: Batching
    #: The data module's attribute `stats`, if it has one. A Task is built from these.
    stats: Stats
    fingerprint: str
    #: The rows of the training and validation loaders, where they are known.
    rows: dict[str, int]
    warnings: list[str]

    def row_ids(self, shard: Shard) -> list[str]:
        """Names a batch's rows by their places in the epoch, since they have no ids."""
        return [f"#{place}" for place in shard.batch]


class OrdinaryDataModule(LightningDataModule):
    """Any attribute that this lacks is the wrapped one's, as in trainer.datamodule.num_classes.

    For a module with loaders of its own, `wrapped` is a second copy of that module. It answers only
    until a Trainer runs, and the loaders then come from the module that is being trained.
    """

    def __init__(self, wrapped: Any, settings: DataSettings, batching: Batching) -> None:
        super().__init__()
        self.wrapped = wrapped
        self._settings = settings
        self._batching = batching
        self._start = (0, 0)
        self._is_predicting = False
        self._finished_hooks: set[str] = set()
        self._inspections: dict[str, Inspection] = {}
        self._wraps_module = isinstance(wrapped, LightningModule)
        wrapped.trainer = _OneDevice(self)
        if self._wraps_module:
            return
        self._hparams = wrapped.hparams
        for name in (*TRANSFER_HOOKS, "on_exception"):
            if hasattr(wrapped, name) and self.has(name):
                setattr(self, name, getattr(wrapped, name))

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped":  # Unpickling looks for attributes before there are any.
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def has(self, hook: str) -> bool:
        return is_overridden(hook, self.wrapped)

    def prepare_data(self) -> None:
        """Runs once on each node, or once in all if `prepare_data_per_node` is false."""
        if "prepare_data" in self._finished_hooks:
            return
        self._finished_hooks.add("prepare_data")
        local_rank = int(os.environ["LOCAL_RANK"]) if ranks.world_size() > 1 else 0
        if ranks.rank() == 0:
            self.wrapped.prepare_data()
        ranks.all_sum(0)  # The others wait, in case the nodes share a disk.
        if ranks.rank() > 0 and local_rank == 0 and self.wrapped.prepare_data_per_node:
            self.wrapped.prepare_data()
        ranks.all_sum(0)

    def setup(self, stage: str) -> None:
        if stage not in self._finished_hooks:
            self._finished_hooks.add(stage)
            self._call("setup", stage)

    def _call(self, hook: str, *arguments: object) -> Any:
        """Seeds each call, so a `random_split` is the same in every process, stage and command."""
        seed_globals(self._settings.split.seed)
        owner, trainer = self.wrapped, self.trainer
        is_running = trainer is not None and trainer.state.status == "running"
        if self._wraps_module and trainer and is_running and hook.endswith("dataloader"):
            owner = trainer.lightning_module
        return getattr(owner, hook)(*arguments)

    def teardown(self, stage: str) -> None:
        self._finished_hooks.discard(stage)
        self.wrapped.teardown(stage)

    def state_dict(self) -> dict[str, Any]:
        return {"wrapped": {} if self._wraps_module else self.wrapped.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._start = (state_dict["epoch"], state_dict["step"])
        if state_dict["wrapped"]:
            self.wrapped.load_state_dict(state_dict["wrapped"])

    def train_dataloader(self) -> Any:
        if not self.has("train_dataloader"):
            raise UserError(f"{type(self.wrapped).__name__} has no train_dataloader.")
        loader = self._call("train_dataloader")
        if isinstance(loader, Mapping | list | tuple):
            loader = CombinedLoader(loader, "max_size_cycle")  # Lightning combines them so.
        return self._shared_out(loader, "train_dataloader", training=True)

    def val_dataloader(self) -> Any:
        return self._evaluation_loaders("val_dataloader")

    def test_dataloader(self) -> Any:
        if self.has("test_dataloader"):
            self.setup("test")
        return self._evaluation_loaders("test_dataloader")

    def predict_dataloader(self) -> Any:
        """Gives the test loader if the wrapped data module has no loader for predicting."""
        hook = "predict_dataloader" if self.has("predict_dataloader") else "test_dataloader"
        if not self.has(hook):
            raise UserError(f"{type(self.wrapped).__name__} has no predict_dataloader.")
        self.setup(hook.removesuffix("_dataloader"))
        return self._evaluation_loaders(hook)

    def prediction_loaders(self) -> list[Iterable[object]]:
        """Returns the loaders for predict.py, in which every process gets each whole batch."""
        self._is_predicting = True
        return CombinedLoader(self.predict_dataloader()).flattened

    def _evaluation_loaders(self, hook: str) -> object:
        loaders = self._call(hook) if self.has(hook) else None
        if isinstance(loaders, CombinedLoader) and loaders._mode == "sequential":
            loaders = loaders.iterables
        if isinstance(loaders, Mapping):
            return {key: self._shared_out(each, f"{hook}[{key}]") for key, each in loaders.items()}
        if isinstance(loaders, list | tuple):
            return [self._shared_out(each, f"{hook}[{key}]") for key, each in enumerate(loaders)]
        return [] if loaders is None else self._shared_out(loaders, hook)

    def _shared_out(self, loader: Any, name: str, training: bool = False) -> object:
        layout = self._layout(training)
        if name not in self._inspections:
            self._inspections[name] = inspect_loader(loader, name, layout)
        how = options(loader) | self._chosen_options()
        if not how.get("num_workers"):
            how = {key: value for key, value in how.items() if key == "pin_memory"}
        if can_plan(loader):
            return planned(loader, layout, **how)
        return ReplayedLoader(loader, layout, self._inspections[name].is_sharded, **how)

    def _layout(self, training: bool) -> Layout:
        for_task = self.trainer is None or isinstance(self.trainer.lightning_module, BaseTask)
        if not training and (
            self._is_predicting or not for_task
        ):  # Each process evaluates every row.
            return Layout(seed=0, training=False, plain_batches=True)
        return Layout(
            seed=self._batching.seed if training else 0,
            training=training,
            rank=ranks.rank(),
            world_size=ranks.world_size(),
            micro_batches=self._batching.micro_batches,
            start=self._start,
            plain_batches=not for_task,
        )

    def _chosen_options(self) -> dict[str, object]:
        """Returns `data.num_workers` and `data.pin_memory`, unless they are left at auto."""
        chosen = {name: getattr(self._settings, name) for name in ("num_workers", "pin_memory")}
        return {name: value for name, value in chosen.items() if value != "auto"}

    @cached_property
    def loader_data(self) -> LoaderData:
        self.setup("fit")
        self.train_dataloader()
        self.val_dataloader()
        found = {k: v for k, v in self._inspections.items() if k.startswith(("train", "val"))}
        names = {
            k: k.replace("val_dataloader", "validation").replace("_dataloader", "") for k in found
        }
        return LoaderData(
            batching=self._batching,
            stats=getattr(self.wrapped, "stats", {}),
            fingerprint=digest([each.fingerprint for each in found.values()]),
            rows={names[name]: each.rows for name, each in found.items() if each.rows},
            warnings=[warning for each in found.values() for warning in each.warnings],
        )


class _OneDevice:
    """Stands in for the Trainer in the wrapped data module, and tells it of a single device."""

    world_size = num_devices = num_nodes = 1
    global_rank = local_rank = node_rank = 0

    def __init__(self, datamodule: OrdinaryDataModule | None) -> None:
        self._datamodule = datamodule

    def __reduce__(self) -> tuple[type, tuple[None]]:
        """A spawned worker gets a copy of the data module if `collate_fn` is one of its methods."""
        return _OneDevice, (None,)

    @property
    def is_global_zero(self) -> bool:
        return ranks.rank() == 0

    def __getattr__(self, name: str) -> Any:
        trainer = None if name.startswith("_") else getattr(self._datamodule, "trainer", None)
        if trainer is None and name == "current_epoch":
            return 0
        if trainer is None:
            raise AttributeError(
                f"A data module is set up before the Trainer exists, so it cannot read "
                f"trainer.{name}. Give it that value as an argument."
            )
        return getattr(trainer, name)
