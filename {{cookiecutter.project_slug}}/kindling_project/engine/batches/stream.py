"""Training on a source that is too large to store, or endless.

Only the head of the stream is prepared. It gives the statistics, and the validation and test rows
if the data has none. Rank 0 alone reads the rest and scatters each global batch, and the loaders'
workers encode it. So no row comes twice, all ranks end together whatever the sizes of the files,
and a resumed run skips exactly the batches that are done. A stream that ends starts again.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from torch.utils.data import Dataset

from .. import ranks
from ..errors import UserError
from ..preparation.lineage import are_held_out
from ..preparation.prepare import Prepared
from ..preparation.splits import TEST, VALIDATION
from ..preprocessing.encoding import Encoder, file_identity, hash_cells, input_keys
from ..preprocessing.mapping import MapPreprocessor, count_loss_terms
from ..preprocessing.rows import Rows
from ..settings import DataSettings
from ..sources.base import LEFT_OUT, Request, add_reason, is_left_out, no_reason
from ..sources.cells import FILE, concatenate, to_names, with_column
from .batch import Batch, Shard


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
    """A Shard that carries its rows to a worker, which encodes them."""

    may_lack_rows = True
    #: The id and the reason of each row that could not be used. `encode` sets it.
    dropped: list[tuple[str, str]]

    def __init__(
        self, rows: pa.Table, ids: list[str], seed: tuple[int, ...], part: int, parts: int
    ) -> None:
        super().__init__(np.arange(len(rows)), np.ones(len(rows)), seed, part, parts)
        self.ids = ids
        self.table: pa.Table = rows.take(self.place)

    def encode(self, encoder: Encoder) -> Rows | None:
        """Encodes its rows, and returns those that can be used. It is a filler if none can."""
        table, self.table = self.table, None  # The rows need not travel back from the worker.
        examples, usable, reasons = encoder.encode_now(table)
        good = no_reason(reasons)
        bad_ids = table["row"].filter(~good).to_pylist()
        faults = zip(bad_ids, reasons.drop_null().to_pylist(), strict=True)
        self.dropped = [] if self.is_filler else list(faults)
        if self.is_filler or not len(usable):
            self.is_filler, self.loss_terms = True, 0.0
            return None
        rows = Rows(examples, usable, True, self.seed, self.place[good])
        has_terms = "loss_terms" in examples
        self.loss_terms = float(rows.array("loss_terms").sum() if has_terms else len(rows))
        return rows

    def weigh_among_ranks(self) -> None:
        """Sets the weight. Only after encoding is it known how many loss terms each rank has."""
        [total] = ranks.all_sum(self.loss_terms)
        self.weight = self.loss_terms * ranks.world_size() / max(total, 1)


class StreamPlan:
    """One long epoch of `steps` global batches, shuffled within blocks of `stream_head` rows."""

    def __init__(
        self,
        read: Callable[[], Iterator[pa.Table]],
        head: Prepared,
        settings: DataSettings,
        seed: int,
        steps: int,
        micro_batches: int,
        first: int,
        held_out_before: dict[str, np.ndarray],
    ) -> None:
        self.held_out_before = held_out_before
        self.read = read
        self.settings = settings
        self.seed = seed
        self.steps = steps
        self.micro_batches = micro_batches
        #: The step at which a resumed run continues.
        self.first = first
        index = head.examples.column("index").to_numpy()
        self.answer_roles = head.encoder.preprocessor.answer_roles
        self.shared_role = head.identities.request.shared_role
        held_out = head.source.take(index[np.isin(head.splits, (VALIDATION, TEST))])
        self.held_out = self._identities(held_out)

    def __len__(self) -> int:
        return self.steps * self.micro_batches

    def __iter__(self) -> Iterator[StreamShard]:
        done = self.first if self.settings.replayable else 0
        batches = itertools.islice(self._batches(), done, None)
        for step in range(self.first, self.steps):
            yield from ranks.scatter(lambda: self._shards(next(batches), step))  # noqa: B023

    def _shards(self, batch: pa.Table, step: int) -> list[list[StreamShard]]:
        """Cuts a global batch into shards. Returns, for each rank, one for each micro-batch."""
        world = ranks.world_size()
        ids = batch["row"].to_pylist()
        parts = world * self.micro_batches
        seed = (self.seed, 0, step, 1)
        shards = [StreamShard(batch, ids, seed, part, parts) for part in range(parts)]
        return [shards[rank::world] for rank in range(world)]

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
        """Reads the stream over and over, skipping held-out rows, their copies and their groups."""
        while True:
            count = 0
            for table in self.read():
                pairs = zip(self._identities(table), self.held_out, strict=True)
                held = np.any([np.isin(ours, theirs) for ours, theirs in pairs], axis=0)
                held |= are_held_out(table, self.held_out_before)
                table = table.filter(~is_left_out(add_reason(table["reason"], held, LEFT_OUT)))
                count += len(table)
                yield table
            if not count:
                raise UserError(
                    "The stream has no training rows left. Give it more, or fewer steps."
                )

    def _identities(self, rows: pa.Table) -> list[np.ndarray]:
        """Hashes each row's input, shared file and group, by which held-out rows are recognised."""
        files = [name for name in rows.column_names if rows[name].type == FILE]
        for name in files:
            cells = [file_identity(file) for file in rows[name].to_pylist()]
            rows = with_column(rows, name, pa.array(cells, pa.string()))
        keys = [input_keys(rows, self.answer_roles)]
        if self.shared_role:
            keys.append(hash_cells(rows, [self.shared_role]))
        if "group" in rows.column_names:
            keys.append(hash_cells(pa.table({"group": to_names(rows["group"])}), ["group"]))
        return keys


class StreamBatches(Dataset):
    """Encodes a StreamShard's rows. If none can be used, a row of the head stands in as filler."""

    def __init__(self, head: Prepared) -> None:
        self.encoder = head.encoder
        self.head = head.examples
        self.spare = head.rows("train")[:1]

    def __getitem__(self, shard: StreamShard) -> Batch:
        rows = shard.encode(self.encoder) or Rows(self.head, self.spare)
        batch = self.encoder.collate(rows)
        if isinstance(self.encoder.preprocessor, MapPreprocessor) and not shard.is_filler:
            terms = count_loss_terms(batch)
            if terms is not None:
                shard.loss_terms = float(terms.sum())
        return Batch(batch, shard)
