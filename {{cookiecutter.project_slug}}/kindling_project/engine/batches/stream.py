"""Training on a source that is too large to store, or endless.

Only the head of the stream is prepared. It gives the statistics, and the validation and test rows
if the data has none. The rest is encoded batch by batch, in the loaders' workers. A stream that
ends starts again, so all ranks end together whatever the sizes of the files.

Files are read in lanes, and each worker reads its own: see lane_reading.py. A live feed, or a
single file that cannot be cut, is read by rank 0, which scatters each global batch.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from torch.utils.data import Dataset, get_worker_info

from .. import ranks
from ..errors import UserError
from ..preparation.prepare import Prepared
from ..preprocessing.mapping import MapPreprocessor, count_loss_terms
from ..preprocessing.rows import Examples, Rows
from ..settings import DataSettings
from ..sources.base import Request, no_reason
from ..sources.cells import concatenate
from .batch import Batch, Shard
from .held_out import HeldOut
from .lane_reading import Bookmarks, LaneReader

#: Each call of `encode` has a fixed cost, so lanes are encoded about this many rows at a time.
ROWS_AHEAD = 1024


def check_streaming(settings: DataSettings, request: Request) -> None:
    needs_all_rows = {
        "data.sampler=balanced": settings.sampler == "balanced",
        "data.split.folds": settings.split.folds,
        "data.split.by=time": settings.split.by == "time",
        "data.columns.split": settings.columns.get("split"),
        "This task": request.needs_all_rows,
        "data.corrections": settings.corrections,
        "data.subset": settings.subset,
        "data.overfit": settings.overfit,
        "Mixing images": any(map((settings.preprocessor or {}).get, ("mixup", "cutmix"))),
    }
    for key, chosen in needs_all_rows.items():
        if chosen:
            raise UserError(f"{key} needs all rows at once. Drop it, or data.streaming=true.")


class StreamShard(Shard):
    """A Shard whose rows a worker encodes. It gets them from rank 0, or reads them from lanes."""

    may_lack_rows = True
    #: The id and the reason of each row that could not be used. `take` sets it.
    dropped: list[tuple[str, str]]

    def __init__(self, size: int, seed: int, step: int, part: int, parts: int) -> None:
        super().__init__(np.arange(size), np.ones(size), (seed, 0, step, 1), part, parts)
        self.step = step
        self.table: pa.Table = None
        #: The ids of its rows, or of the whole batch's if rank 0 has read them.
        self.ids: list[str] = []
        self.bookmarks: Bookmarks = {}
        #: How many rows of the whole batch could not be used. `weigh_among_ranks` sets it.
        self.faults = 0

    def take(
        self, examples: Examples, usable: np.ndarray, reasons: list[str | None]
    ) -> Rows | None:
        """Returns those of its encoded rows that can be used. It is a filler if none can."""
        good = np.array([reason is None for reason in reasons])
        own_ids = self.ids if len(self.ids) == len(reasons) else [self.ids[n] for n in self.place]
        faults = [(row, reason) for row, reason in zip(own_ids, reasons, strict=True) if reason]
        self.dropped = [] if self.is_filler else faults
        if self.is_filler or not len(usable):
            self.is_filler, self.loss_terms = True, 0.0
            return None
        rows = Rows(examples, usable, True, self.seed, self.place[good])
        has_terms = "loss_terms" in examples
        self.loss_terms = float(rows.array("loss_terms").sum() if has_terms else len(rows))
        return rows


def weigh_among_ranks(shards: list[StreamShard]) -> None:
    """Sets the weights of one step's shards. Their loss terms are known only after encoding."""
    terms = sum(shard.loss_terms for shard in shards)
    total, faults = ranks.all_sum(terms, sum(len(shard.dropped) for shard in shards))
    for shard in shards:
        shard.weight = shard.loss_terms * shard.parts / max(total, 1)
        shard.faults = int(faults)


class StreamPlan:
    """One long epoch of `steps` global batches. A resumed run continues at the step `first`."""

    def __init__(self, size: int, seed: int, steps: int, micro_batches: int, first: int) -> None:
        self.size = size
        self.seed = seed
        self.steps = steps
        self.micro_batches = micro_batches
        self.first = first

    def __len__(self) -> int:
        return self.steps * self.micro_batches

    def __iter__(self) -> Iterator[StreamShard]:
        for step in range(self.first, self.steps):
            yield from self.shards(step, ranks.rank())

    def shards(self, step: int, rank: int) -> list[StreamShard]:
        """Returns a rank's shard for each micro-batch of a step."""
        parts = ranks.world_size() * self.micro_batches
        own = range(rank, parts, ranks.world_size())
        return [StreamShard(self.size, self.seed, step, part, parts) for part in own]


class ScatteringPlan(StreamPlan):
    """Rank 0 reads the rows, and shuffles them within blocks of `stream_head`."""

    def __init__(
        self,
        plan: StreamPlan,
        read: Callable[[], Iterator[pa.Table]],
        held_out: HeldOut,
        settings: DataSettings,
    ) -> None:
        super().__init__(plan.size, plan.seed, plan.steps, plan.micro_batches, plan.first)
        self.read = read
        self.held_out = held_out
        self.settings = settings

    def __iter__(self) -> Iterator[StreamShard]:
        done = self.first if self.settings.replayable else 0
        batches = itertools.islice(self._batches(), done, None)
        for step in range(self.first, self.steps):
            yield from ranks.scatter(lambda: self._filled(next(batches), step))  # noqa: B023

    def _filled(self, batch: pa.Table, step: int) -> list[list[StreamShard]]:
        """Returns every rank's shards of a step, with their rows."""
        shards = [self.shards(step, rank) for rank in range(ranks.world_size())]
        ids = batch["row"].to_pylist()
        for shard in itertools.chain(*shards):
            shard.table, shard.ids = batch.take(shard.place), ids
        return shards

    def _batches(self) -> Iterator[pa.Table]:
        size = self.settings.batch_size
        block = max(1, self.settings.stream_head // size) * size
        generator = np.random.default_rng(self.seed)
        waiting = []
        count = 0
        for table in self._training_rows():
            waiting.append(table)
            count += len(table)
            while count >= block:
                rows = concatenate(waiting)
                waiting = [rows.slice(block)]
                count -= block
                shuffled = rows.slice(0, block).take(generator.permutation(block))
                yield from (shuffled.slice(start, size) for start in range(0, block, size))

    def _training_rows(self) -> Iterator[pa.Table]:
        """Reads the stream over and over."""
        while True:
            count = 0
            for table in map(self.held_out.drop, self.read()):
                count += len(table)
                yield table
            if not count:
                raise UserError(
                    "The stream has no training rows left. Give it more, or fewer steps."
                )


class _Ready(NamedTuple):
    ids: list[str]
    bookmarks: Bookmarks
    examples: Examples
    usable: np.ndarray
    reasons: list[str | None]


class StreamBatches(Dataset):
    """Encodes a StreamShard's rows. If none can be used, a row of the head stands in as filler."""

    def __init__(self, head: Prepared, reader: LaneReader | None) -> None:
        self.reader = reader
        self.encoder = head.encoder
        #: The rows that were encoded ahead, by step and part.
        self.ready: dict[tuple[int, int], _Ready] = {}
        self.head = head.examples
        self.spare = head.rows("train")[:1]

    def __getitem__(self, shard: StreamShard) -> Batch:
        if self.reader:
            if (shard.step, shard.part) not in self.ready:
                self._read_ahead(self.reader, shard)
            ready = self.ready.pop((shard.step, shard.part))
            shard.ids, shard.bookmarks, examples, usable, reasons = ready
        else:
            table, shard.table = shard.table, None  # The rows need not travel back from the worker.
            examples, usable, errors = self.encoder.encode_now(table)
            reasons = errors.to_pylist()
        rows = shard.take(examples, usable, reasons) or Rows(self.head, self.spare)
        batch = self.encoder.collate(rows)
        if isinstance(self.encoder.preprocessor, MapPreprocessor) and not shard.is_filler:
            terms = count_loss_terms(batch)
            if terms is not None:
                shard.loss_terms = float(terms.sum())
        return Batch(batch, shard)

    def _read_ahead(self, reader: LaneReader, shard: StreamShard) -> None:
        """Encodes the rows of several steps in one call, if this worker will get those steps."""
        groups, size = reader.lanes.groups, len(shard.place)
        worker = get_worker_info()
        is_mine = not worker or groups % worker.num_workers == 0
        is_light = not self.encoder.preprocessor.file_roles
        turns = max(1, ROWS_AHEAD // size) if is_mine and is_light else 1
        table, bookmarks = reader.rows_at(shard.step, shard.place, turns)
        examples, usable, errors = self.encoder.encode_now(table)
        ids, reasons = table["row"].to_pylist(), errors.to_pylist()
        usable_before = np.append(0, no_reason(errors).cumsum())
        for turn in range(turns):
            start, end = turn * size, (turn + 1) * size
            own = usable[usable_before[start] : usable_before[end]]
            ready = _Ready(ids[start:end], bookmarks, examples, own, reasons[start:end])
            self.ready[shard.step + turn * groups, shard.part] = ready
