"""The stages that a data module calls, from a path to the parts of a DataLoader."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset, DatasetDict

from . import ranks
from .batches.batch import Shard
from .batches.dataset import BatchDataset
from .batches.evaluation import EvaluationPlan, cut_into_batches, in_order
from .batches.held_out import HeldOut
from .batches.lane_reading import Bookmarks, LaneReader
from .batches.loader import choose_workers
from .batches.plan import BatchPlan
from .batches.stream import ScatteringPlan, StreamBatches, StreamPlan, StreamShard, check_streaming
from .batches.views import example_numbers, view_splits
from .errors import UserError
from .fingerprints import digest, function_state
from .preparation.earlier import Ancestors, OwnSplits
from .preparation.lineage import Lineage
from .preparation.prepare import Prepared, split_and_fit
from .preparation.sanity import check_reading
from .preparation.source import EXTRA_PREFIX, MakeDataset, Source, find_source, one_split
from .preparation.splitter import class_labels
from .preparation.stored_examples import StoredExamples, store_examples
from .preparation.stored_rows import StoredRows, store_rows
from .preprocessing.preprocessor import Preprocessor
from .preprocessing.rows import Rows, Stats
from .preprocessing.torch_dataset import TorchRows
from .remote.bucket import is_address
from .settings import DataSettings
from .sources.base import Observed, Part
from .sources.lanes import plan_lanes
from .sources.standard import read_rows

#: Which rows the test loader gives. evaluate.py scores "all" rows of other data, and audit.py
#: judges those that are "held out".
TestRows = Literal["test split", "all", "held out"]
Plan = BatchPlan | EvaluationPlan | StreamPlan
#: With `data.overfit`, an epoch repeats its one batch this many times.
OVERFIT_STEPS = 25


@dataclass(frozen=True)
class Batching:
    """What the batches depend on, apart from the `data` section."""

    seed: int = 0
    #: The number of micro-batches that gradient accumulation cuts each batch into.
    micro_batches: int = 1
    #: A stream has one long epoch of this many steps.
    stream_steps: int = 0
    accelerator: str = "auto"
    #: limit_val_batches and limit_test_batches, under the names "validation" and "test".
    limits: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class DataPipeline:
    """Has the three stages before training. Each is cached, and one process builds it for all."""

    settings: DataSettings
    preprocessor: Preprocessor | None
    #: Makes the rows in code, in place of reading `settings.path`.
    make_dataset: MakeDataset | None = None
    batching: Batching = Batching()
    #: What this run, or the run of its `init_from`, has decided about the splits.
    earlier_splits: OwnSplits | Ancestors | None = None
    #: A trained model's statistics. With them, nothing is fitted.
    stats: Stats | None = None
    test_rows: TestRows = "test split"

    def read(self) -> StoredRows:
        """Reads the source into a `datasets.Dataset`. A faulty row is kept, with a reason."""
        source = find_source(self.settings, self.preprocessor, self.make_dataset, self.stats)
        if self.settings.streaming and self.stats is None:
            check_streaming(self.settings, source.request)
            source = self._with_lanes(source)
        if self.test_rows == "all":
            source = replace(source, parts=[replace(part, split="test") for part in source.parts])
        origin = None
        make = self.make_dataset
        if isinstance(make, partial):
            # A dataset's own fingerprint covers its arguments, but a stream has no fingerprint.
            origin = function_state(make if self.settings.streaming else make.func)
        return store_rows(source, origin)

    def _with_lanes(self, source: Source) -> Source:
        """A run that has begun keeps its number of lanes, since its batches depend on that."""
        earlier = self.earlier_splits
        count = (
            earlier.stream_lanes if isinstance(earlier, OwnSplits) else self.settings.stream_lanes
        )
        if not plan_lanes(source.parts, source.request, self.settings, count):
            return source
        source = find_source(self.settings, self.preprocessor, self.make_dataset, for_lane=True)
        return replace(source, lanes=plan_lanes(source.parts, source.request, self.settings, count))

    def encode(self, rows: StoredRows) -> StoredExamples:
        """Runs the preprocessor's `survey`, and then its `encode` inside `Dataset.map`."""
        return store_examples(rows, self.stats)

    def split(self, examples: StoredExamples) -> "PreparedData":
        """Makes the splits that the data lacks, and runs the preprocessor's `fit` on train."""
        source, observed = examples.rows.source, examples.rows.observed
        # A run that has begun must be able to go on, whatever a later release would ask of it.
        is_new_run = self.stats is None and not isinstance(self.earlier_splits, OwnSplits)
        if is_new_run and (doubts := [*source.doubts, *observed.doubts]):
            raise UserError(" ".join(doubts[:3]))
        prepared = split_and_fit(examples, self.stats, self.earlier_splits)
        if is_new_run and self.settings.sanity_checks:
            check_reading(prepared)
        return PreparedData(self, source, prepared, observed)

    def extra_pipelines(self, source: Source, stats: Stats) -> dict[str, "DataPipeline"]:
        """Returns a pipeline for each further validation set, whose test split is that set."""
        reset: Any = dict.fromkeys(
            ("validation_path", "test_path", "subset", "corrections", "files_in")
        )
        settings = replace(
            self.settings, extra_validation={}, streaming=False, stream_lanes="auto", **reset
        )
        other = replace(self, settings=settings, earlier_splits=None, stats=stats, test_rows="all")
        make = self.make_dataset
        pipelines = {}
        for name in source.extra_splits:
            assert make is not None
            pipelines[name] = replace(other, make_dataset=partial(one_split, make, settings, name))
        for name, path in self.settings.extra_validation.items():
            takes_path = isinstance(make, partial) and "path" in make.keywords
            if not takes_path and not self.preprocessor:
                raise UserError("data.dataset needs a `path` argument for data.extra_validation.")
            pipelines[EXTRA_PREFIX + name] = replace(
                other,
                settings=replace(settings, path=path),
                make_dataset=partial(make, path=path) if make and takes_path else None,
            )
        return pipelines


class PreparedData:
    """The split and encoded data, with what a DataLoader needs for it."""

    def __init__(
        self, pipeline: DataPipeline, source: Source, prepared: Prepared, observed: Observed
    ) -> None:
        self.pipeline = pipeline
        #: The source's columns that were not read.
        self.unused_columns = observed.unused
        #: How the source spells the column of each role and feature.
        self.column_names = observed.names
        self.settings = pipeline.settings
        self.batching = pipeline.batching
        self.source = source
        self.prepared = prepared
        #: Where a stream's lanes are. training/streams.py saves and restores them.
        self.bookmarks: Bookmarks = {}
        #: The further validation sets, by the names of their splits. Each is its data's test split.
        self.extra: dict[str, PreparedData] = {}
        if pipeline.stats is None:
            for name, other in pipeline.extra_pipelines(source, prepared.stats).items():
                self.extra[name] = other.split(other.encode(other.read()))

    def of(self, split: str) -> "PreparedData":
        """Returns the data that a split of `dataset_dict` is a view of."""
        return self.extra.get(split, self)

    @property
    def stats(self) -> Stats:
        """What the preprocessor found, such as the classes. The task is built from these."""
        return self.prepared.stats

    def dataset_dict(self) -> DatasetDict:
        """Returns the splits as views of the cache. For a stream, they hold only its head."""
        rows = {name: self.prepared.rows(name) for name in ("train", "validation", "test")}
        if self.pipeline.test_rows == "held out":
            rows["test"] = np.flatnonzero(self.prepared.held_out)
        splits = view_splits(self.prepared, rows)
        splits.update({name: data.dataset_dict()["test"] for name, data in self.extra.items()})
        return splits

    def batches(self, training: bool) -> BatchDataset | StreamBatches:
        """Returns a torch Dataset that maps each of the sampler's shards to a collated batch."""
        if training and self.settings.streaming:
            return StreamBatches(self.prepared, self._lane_reader())
        augment = training and not self.settings.overfit
        prepared = self.prepared
        training_rows = prepared.rows("train") if training else None
        return BatchDataset(prepared.examples, prepared.encoder, augment, training_rows)

    def sampler(
        self, name: str, split: Dataset, start: tuple[int, int] = (0, 0), sharded: bool = True
    ) -> Plan:
        """Returns the DistributedSampler for the split of that name in `dataset_dict`.

        `start` is the epoch and the step at which a resumed run continues. Unless `sharded`, every
        process evaluates all rows.
        """
        settings, batching, training = self.settings, self.batching, name == "train"
        rows = example_numbers(split, self.prepared)
        if training and settings.streaming:
            return self._stream_plan(first_step=start[1])
        strata = None
        if settings.overfit:
            shuffled = np.random.default_rng(0).permutation(self.prepared.rows("train"))
            rows = np.tile(shuffled[: settings.batch_size], OVERFIT_STEPS if training else 1)
        elif training and settings.sampler == "balanced":
            rows, strata = self._with_strata(rows)
        if not training:
            limit = batching.limits.get("test" if name == "test" else "validation")
            return self.evaluation_plan(_first_batches(rows, settings.batch_size, limit), sharded)
        return BatchPlan(
            rows,
            settings.batch_size,
            seed=batching.seed,
            rank=ranks.rank(),
            world_size=ranks.world_size(),
            micro_batches=batching.micro_batches,
            loss_terms=self.prepared.loss_terms,
            strata=strata,
            visit_all=settings.visit_all,
            start=start,
        )

    def evaluation_plan(self, rows: np.ndarray, sharded: bool = True) -> EvaluationPlan:
        """Returns the batches in which these examples are scored."""
        size, prepared = self.settings.eval_batch_size, self.prepared
        if size != "auto":
            places = in_order(len(rows), int(size))
        elif not sharded:  # An ordinary module may average its scores over the batches.
            places = in_order(
                len(rows), -(-self.settings.batch_size // self.batching.micro_batches)
            )
        else:
            places = cut_into_batches(
                prepared.examples,
                rows,
                prepared.encoder.preprocessor,
                lambda some: prepared.encoder.collate(Rows(prepared.examples, some)),
                self.settings.batch_size,
            )
        rank, world_size = (ranks.rank(), ranks.world_size()) if sharded else (0, 1)
        return EvaluationPlan([rows[own] for own in places], prepared.loss_terms, rank, world_size)

    def _with_strata(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows in ascending order, and the rarest class of each."""
        labels = class_labels(self.prepared.examples)
        if not len(labels.rows):
            raise UserError("data.sampler=balanced needs classes. Use data.sampler=shuffle.")
        inside = np.zeros(len(self.prepared.examples), bool)
        inside[rows] = True
        return np.flatnonzero(inside), labels.within(inside).rarest(int(inside.sum()))

    def _stream_plan(self, first_step: int) -> StreamPlan:
        settings, batching = self.settings, self.batching
        plan = StreamPlan(
            settings.batch_size,
            batching.seed,
            batching.stream_steps,
            batching.micro_batches,
            first_step,
        )
        if self.source.lanes:
            return plan
        parts = [part for part in self.source.parts if part.split == "train"]
        return ScatteringPlan(plan, partial(self._read_stream, parts), self._held_out(), settings)

    def _lane_reader(self) -> LaneReader | None:
        if not self.source.lanes:
            return None
        return LaneReader(
            self.source.lanes,
            self._read_stream,
            self._held_out().drop,
            self.batching.seed,
            self.settings.batch_size,
            self.settings.stream_head,
            self.bookmarks,
        )

    @property
    def _read_stream(self) -> Callable[[list[Part]], Iterator[pa.Table]]:
        request = replace(self.source.request, dialect=self.stats["dialect"])
        return partial(read_rows, request=request, settings=self.settings, as_stream=True)

    def _held_out(self) -> HeldOut:
        earlier = self.pipeline.earlier_splits
        return HeldOut(self.prepared, earlier.held_out_hashes() if earlier else {})

    def num_workers(self, batches: BatchDataset | StreamBatches, sampler: Plan) -> int:
        """Returns `data.num_workers`. For `auto`, it times a batch and counts the free cores."""
        if self.settings.num_workers != "auto":
            return int(self.settings.num_workers)
        on_cpu = self._accelerator == "cpu"
        if isinstance(batches, BatchDataset):
            return choose_workers(batches, sampler, on_cpu)
        spare_cores = ranks.cores() // 4 if on_cpu else ranks.cores() - 1
        if self.source.lanes:  # With a power of two, each worker needs only some of the lanes.
            return max(count for count in (0, 1, 2, 4, 8) if count <= spare_cores)
        # The rows are scattered by collectives, so all ranks must prefetch equally far.
        return ranks.on_rank_zero(lambda: min(8, spare_cores))

    @property
    def pin_memory(self) -> bool:
        """Returns `data.pin_memory`, where `auto` means on a GPU."""
        if self._accelerator == "mps":  # It shares its memory with the host.
            return False
        if self.settings.pin_memory == "auto":
            return self._accelerator != "cpu"
        return bool(self.settings.pin_memory)

    @property
    def _accelerator(self) -> str:
        if self.batching.accelerator not in ("auto", "gpu"):
            return self.batching.accelerator
        return "cuda" if torch.cuda.device_count() else "cpu"

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the rows, their labels or their splits, but not with where they are kept."""
        fingerprint = self.prepared.report["fingerprint"]
        if self.settings.streaming:
            parts = [part for part in self.source.parts if part.split == "train"]
            sizes = [p.size for p in parts if os.path.isfile(p.name) or is_address(p.name)]
            fingerprint = digest(fingerprint, sizes)
            if self.source.lanes:  # The weights are part of data.path, which may change.
                fingerprint = digest(fingerprint, self.source.lanes.shares)
        if self.extra:
            fingerprint = digest(fingerprint, {k: v.fingerprint for k, v in self.extra.items()})
        if isinstance(self.source.preprocessor, TorchRows):
            return f"{fingerprint}-{self.source.preprocessor.contents}"
        return fingerprint

    def count_trained(self, lineage: Lineage) -> int:
        """Counts the test split's rows that the runs of a lineage are known to have trained on."""
        prepared = self.prepared
        index = Rows(prepared.examples, prepared.rows("test")).array("index")
        matches = lineage.find(prepared.identities, index)
        return int((matches.trained & ~matches.guessed).sum())

    def row_ids(self, shard: Shard) -> list[str]:
        """Returns the ids of the rows in a shard's global batch. From lanes, only its own."""
        return shard.ids if isinstance(shard, StreamShard) else self.prepared.ids(shard.batch)


def _first_batches(rows: np.ndarray, batch_size: int, limit: float | None) -> np.ndarray:
    """Keeps the rows of `limit` batches. As in Lightning, a float is a fraction of them all."""
    if not limit:
        return rows
    if isinstance(limit, float):
        limit = max(1, int(limit * -(-len(rows) // batch_size)))
    return rows[: limit * batch_size]
