"""The one LightningDataModule. Tasks differ in their Preprocessor, never in a subclass of this."""

import importlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from lightning import LightningDataModule

from .. import ranks
from ..errors import UserError
from ..fingerprints import digest, function_state
from ..preparation.census import class_labels
from ..preparation.earlier import Ancestors, OwnSplits
from ..preparation.prepare import Prepared, prepare
from ..preprocessing.preprocessor import Preprocessor, Stats
from ..preprocessing.request import make_request
from ..preprocessing.torch_dataset import TorchRows, is_torch_dataset
from ..secrets import hide
from ..seeding import seed_globals
from ..settings import DataSettings
from ..sources.base import Part, Request
from ..sources.locate import find_parts
from ..sources.standard import read_rows
from .loading import Batches, Loader, choose_workers, make_loader
from .sampling import BatchPlan, Shard
from .stream import StreamBatches, StreamPlan, StreamShard, check_streaming


class DataModule(LightningDataModule):
    """`dataset` makes the data in code, in place of reading `settings.path`.

    `stats` are a trained model's. With them nothing is fitted; with `test_only`, nothing is split.
    `micro_batches` is the number of accumulation micro_batches that each batch is cut into.
    `earlier` holds what this run or its ancestors have decided about the splits.
    """

    #: The Shard that the current batch was made from.
    shard: Shard

    def __init__(
        self,
        settings: DataSettings,
        preprocessor: Preprocessor | None = None,
        dataset: Callable[..., Any] | None = None,
        seed: int = 0,
        micro_batches: int = 1,
        stats: Stats | None = None,
        test_only: bool = False,
        earlier: OwnSplits | Ancestors | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.preprocessor, self.dataset = settings, preprocessor, dataset
        self.seed, self.micro_batches, self.stats, self.test_only = (
            seed,
            micro_batches,
            stats,
            test_only,
        )
        self.earlier = earlier
        self.start = (0, 0)  # the epoch and the step within it that training begins at
        self.stream_steps = 0
        self.notes: list[str] = []
        self._part_names: list[str] = []
        self._loaders: list[Loader] = []
        if settings.streaming and stats is None:
            check_streaming(settings, preprocessor)

    def source(self) -> tuple[list[Part], Request, Preprocessor]:
        made = self._make_dataset(training=False)
        if made is not None and is_torch_dataset(made):
            augmented = self._make_dataset(training=True) if self._asks_for_mode else made
            rows = TorchRows(made, augmented, self.settings)
            return *rows.source(), rows
        if self.preprocessor is None:
            raise UserError(
                "The experiment needs a preprocessor, or a torch Dataset as data.dataset."
            )
        request = make_request(self.preprocessor, self.settings, self.stats)
        find = find_parts
        if self.settings.pair.path:  # which only some projects have
            find = importlib.import_module("..sources.pairing", __package__).find_pairs
        parts, notes = find(self.settings, request, made)
        self.notes, self._part_names = list(map(hide, notes)), [part.name for part in parts]
        return parts, request, self.preprocessor

    @property
    def _asks_for_mode(self) -> bool:
        return bool(self.dataset and "training" in inspect.signature(self.dataset).parameters)

    def _make_dataset(self, training: bool) -> Any:
        if self.dataset is None:
            return None
        seed_globals(self.settings.split.seed)  # a dataset drawn at random is the same everywhere
        make = partial(self.dataset, training=training) if self._asks_for_mode else self.dataset
        made = make()
        given = {"validation": self.settings.validation_path, "test": self.settings.test_path}
        if any(given.values()) and is_torch_dataset(made):
            if isinstance(made, Mapping) or "path" not in inspect.signature(make).parameters:
                raise UserError("data.dataset needs a `path` argument to read splits from files.")
            return {"train": made} | {name: make(path=path) for name, path in given.items() if path}
        if isinstance(made, Iterator):  # a generator must be called again for each pass
            return make
        return dict(made) if isinstance(made, Mapping) else made

    @cached_property
    def prepared(self) -> Prepared:
        """Every rank asks for this. The cache's lock lets one of them do the work."""
        parts, request, preprocessor = self.source()
        if self.test_only:
            parts = [replace(part, split="test") for part in parts]
        self._train_parts = [p for p in parts if p.split == "train"]
        self._request = request
        origin = None
        if isinstance(self.dataset, partial):  # only a stream's state does not cover its rows
            origin = function_state(self.dataset if self.settings.streaming else self.dataset.func)
        return prepare(
            parts, request, preprocessor, self.settings, origin, self.stats, self.earlier
        )

    @property
    def source_files(self) -> list[Path]:
        """The tables and other single files that the latest `source` call found."""
        settings = self.settings
        names: list[object] = [*self._part_names]
        for given in (settings.path, settings.validation_path, settings.test_path):
            names += given if isinstance(given, list) else [given]
        corrections = settings.corrections
        names += corrections if isinstance(corrections, list) else [corrections]
        names += [settings.pair.path, settings.label_names]
        paths = {os.path.expanduser(name) for name in names if isinstance(name, str)}
        return sorted({Path(path).resolve() for path in paths if os.path.isfile(path)})

    @property
    def fingerprint(self) -> str:
        """Changes with the rows, their labels or their splits, and not with where they are kept."""
        head = self.prepared.report["fingerprint"]
        if self.settings.streaming:
            names = [part.name for part in self._train_parts]
            head = digest(head, [os.path.getsize(name) for name in names if os.path.isfile(name)])
        preprocessor = self.prepared.encoder.preprocessor
        return f"{head}-{preprocessor.contents}" if isinstance(preprocessor, TorchRows) else head

    def plan(self, split: str) -> Any:
        data, settings, training = self.prepared, self.settings, split == "train"
        if training and settings.streaming:
            steps, first = self.stream_steps, self.start[1]
            request = replace(self._request, dialect=data.stats["dialect"])
            read = partial(read_rows, self._train_parts, request, settings, as_stream=True)
            held_out = self.earlier.held_out_hashes() if self.earlier else {}
            return StreamPlan(
                read, data, settings, self.seed, steps, self.micro_batches, first, held_out
            )
        rows, strata = data.rows(split), None
        if settings.overfit:
            rows = np.random.default_rng(0).permutation(data.rows("train"))[: settings.batch_size]
            rows = np.tile(rows, 25 if training else 1)
        elif training and settings.sampler == "balanced":
            labels = class_labels(data.examples)
            if not len(labels.rows):
                raise UserError("data.sampler=balanced needs classes. Use data.sampler=shuffle.")
            strata = labels.within(data.batched(split)).rarest(len(rows))
        if not (training or self._gathers_outputs):
            # What such a module logs is of its own process's rows, so each process gets them all.
            return BatchPlan(rows, -(-settings.batch_size // self.micro_batches), training=False)
        return BatchPlan(
            rows,
            settings.batch_size,
            training=training,
            seed=self.seed,
            rank=ranks.rank(),
            world_size=ranks.world_size(),
            micro_batches=self.micro_batches,
            loss_terms=data.loss_terms,
            strata=strata,
            visit_all=settings.visit_all,
            start=self.start,
        )

    @property
    def _gathers_outputs(self) -> bool:
        """False for an ordinary LightningModule."""
        return self.trainer is None or hasattr(self.trainer.lightning_module, "for_intervals")

    def loader(self, split: str, on_cpu: bool = True, workers: int | None = None) -> Loader:
        data, settings, training = self.prepared, self.settings, split == "train"
        plan = self.plan(split)
        batches: Any = Batches(data.examples, data.encoder, training and not settings.overfit)
        if isinstance(plan, StreamPlan):
            batches = StreamBatches(data)
        if workers is None and settings.num_workers != "auto":
            workers = int(settings.num_workers)
        elif workers is None and isinstance(plan, StreamPlan):  # all ranks must prefetch alike
            spare = ranks.cores() // 4 if on_cpu else ranks.cores() - 1
            workers = ranks.on_rank_zero(lambda: min(8, spare))
        elif workers is None:
            workers = choose_workers(batches, plan, on_cpu)
        pin_memory = not on_cpu if settings.pin_memory == "auto" else bool(settings.pin_memory)
        self._loaders.append(make_loader(batches, plan, workers, pin_memory))
        return self._loaders[-1]

    def _loader(self, split: str) -> Loader:
        assert self.trainer is not None
        device = self.trainer.strategy.root_device.type
        loader = self.loader(split, on_cpu=device == "cpu")
        loader.pin_memory &= device != "mps"  # which shares its memory with the host
        return loader

    def train_dataloader(self) -> Loader:
        return self._loader("train")

    def val_dataloader(self) -> Loader:
        return self._loader("validation")

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Takes the Shard off, so that a module sees just what `collate` made."""
        batch, shard = batch
        if isinstance(shard, StreamShard):  # only now is it known how much each rank has
            shard.weight = (
                shard.loss_terms * ranks.world_size() / max(*ranks.all_sum(shard.loss_terms), 1)
            )
        self.shard = shard
        return batch

    def row_ids(self, shard: Shard) -> list[str]:
        """The ids of the rows in the global batch that a shard belongs to."""
        return shard.ids if isinstance(shard, StreamShard) else self.prepared.ids(shard.batch)

    def close(self) -> None:
        while self._loaders:
            self._loaders.pop().close()
