"""Training on a source that is too large to store, or endless.

Only the head of the stream is prepared: it gives the statistics, and the validation and test rows
that are not given. Rank 0 alone reads the rest and deals each global batch out, and the loaders'
workers encode it. So no row comes twice, shards of any sizes end together, and a resumed run skips
exactly the batches that are done. A stream that ends starts again.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from lightning import Callback, Trainer
from torch.utils.data import Dataset

from .. import ranks
from ..errors import UserError
from ..files import writing
from ..preparation.lineage import are_held_out
from ..preparation.prepare import Prepared
from ..preparation.splits import TEST, VALIDATION
from ..preprocessing.encoding import file_identity, hash_cells, input_keys
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Rows
from ..settings import DataSettings
from ..sources.base import LEFT_OUT, add_reason, is_left_out, no_reason
from ..sources.cells import to_names, with_column
from .sampling import Shard


def check_streaming(settings: DataSettings, preprocessor: Preprocessor | None) -> None:
    refused = {
        "data.sampler=balanced": settings.sampler == "balanced",
        "data.split.folds": settings.split.folds,
        "data.split.by=time": settings.split.by == "time",
        "data.columns.split": settings.columns.get("split"),
        "This task": preprocessor and preprocessor.needs_all_rows,
        "data.corrections": settings.corrections,
        "data.subset": settings.subset,
        "data.overfit": settings.overfit,
    }
    for key, chosen in refused.items():
        if chosen:
            raise UserError(f"{key} needs all rows at once. Drop it, or data.streaming=true.")


class StreamShard(Shard):
    """A Shard that carries its rows, and brings back the ids and reasons of those not used."""

    __slots__ = ("dropped", "ids", "table")
    dropped: list[tuple[str, str]]
    ids: list[str]
    table: Any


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
        self.read, self.settings, self.seed = read, settings, seed
        self.steps, self.micro_batches, self.first = steps, micro_batches, first
        index = head.examples.column("index").to_numpy()
        self.preprocessor = head.encoder.preprocessor
        held_out = head.source.take(index[np.isin(head.splits, (VALIDATION, TEST))])
        self.held_out = _identities(held_out, self.preprocessor)

    def __len__(self) -> int:
        return self.steps * self.micro_batches

    def __iter__(self) -> Iterator[StreamShard]:
        done = self.first if self.settings.replayable else 0
        batches = itertools.islice(self._batches(), done, None)
        for step in range(self.first, self.steps):
            yield from ranks.scatter(lambda: self._shards(next(batches), step))  # noqa: B023

    def _shards(self, batch: pa.Table, step: int) -> list[list[StreamShard]]:
        world, count = ranks.world_size(), len(batch)
        ids = batch["row"].to_pylist()
        shards = []
        for part in range(parts := world * self.micro_batches):
            shard = StreamShard(
                np.arange(count), np.ones(count), (self.seed, 0, step, 1), part, parts
            )
            shard.table = batch.take(shard.place)
            shard.ids = ids
            shards.append(shard)
        return [shards[rank::world] for rank in range(world)]

    def _batches(self) -> Iterator[pa.Table]:
        size = self.settings.batch_size
        block = max(1, self.settings.stream_head // size) * size
        generator, waiting, count = np.random.default_rng(self.seed), [], 0
        for table in self._training_rows():
            waiting.append(table)
            count += len(table)
            while count >= block:
                rows = pa.concat_tables(waiting)
                waiting, count = [rows.slice(block)], count - block
                shuffled = rows.slice(0, block).take(generator.permutation(block))
                yield from (shuffled.slice(start, size) for start in range(0, block, size))

    def _training_rows(self) -> Iterator[pa.Table]:
        """Pass after pass, less the rows held out, their copies and their groups."""
        while True:
            count = 0
            for table in self.read():
                pairs = zip(_identities(table, self.preprocessor), self.held_out, strict=True)
                held = np.any([np.isin(mine, theirs) for mine, theirs in pairs], axis=0)
                held |= are_held_out(table, self.held_out_before)
                table = table.filter(~is_left_out(add_reason(table["reason"], held, LEFT_OUT)))
                count += len(table)
                yield table
            if not count:
                raise UserError(
                    "The stream has no training rows left. Give it more, or fewer steps."
                )


def _identities(rows: pa.Table, preprocessor: Preprocessor) -> list[np.ndarray]:
    """Hashes by which a held-out row is known again: of its input, shared file and group."""
    files = [name for name in rows.column_names if pa.types.is_struct(rows[name].type)]
    for name in files:
        cells = [file_identity(file) for file in rows[name].to_pylist()]
        rows = with_column(rows, name, pa.array(cells, pa.string()))
    keys = [input_keys(rows, preprocessor.answer_roles)]
    if preprocessor.shared_role:
        keys.append(hash_cells(rows, [preprocessor.shared_role]))
    if "group" in rows.column_names:
        keys.append(hash_cells(pa.table({"group": to_names(rows["group"])}), ["group"]))
    return keys


class StreamBatches(Dataset):
    """Encodes a StreamShard's rows. If none can be used, a row of the head stands in as filler."""

    def __init__(self, head: Prepared) -> None:
        self.encoder = head.encoder
        self.head = head.examples
        self.spare = head.rows("train")[:1]

    def __getitem__(self, shard: StreamShard) -> tuple[Any, StreamShard]:
        table, shard.table = shard.table, None
        examples, usable, reasons = self.encoder.encode_now(table)
        good = no_reason(reasons)
        rows = Rows(examples, usable, True, shard.seed, shard.place[good])
        faults = zip(
            table["row"].filter(~good).to_pylist(), reasons.drop_null().to_pylist(), strict=True
        )
        shard.dropped = [] if shard.filler else list(faults)
        if shard.filler or not len(rows):
            rows, shard.loss_terms = Rows(self.head, self.spare), 0.0
        else:
            shard.loss_terms = float(
                rows.array("loss_terms").sum() if "loss_terms" in examples else len(rows)
            )
        return self.encoder.collate(rows), shard


class StreamFaults(Callback):
    """Lists the rows of a stream that could not be used, and stops if they are many."""

    def __init__(self, path: Path, limit: float) -> None:
        self.path, self.limit = path, limit
        self.rows = self.faults = 0

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        shard = trainer.datamodule.shard  # type: ignore[attr-defined]
        rows, faults = ranks.all_sum(len(shard.place), len(shard.dropped))
        self.rows, self.faults = self.rows + int(rows), self.faults + int(faults)
        if faults and (found := ranks.gather(shard.dropped)):
            with writing(self.path), self.path.open("a", encoding="utf-8") as file:
                for row, reason in itertools.chain(*found):
                    file.write(json.dumps({"row": row, "reason": reason}) + "\n")
        if self.faults > max(100, self.limit * self.rows):
            raise UserError(
                f"{self.faults:,} of the stream's last {self.rows:,} rows cannot be used: see "
                f"{self.path}. If its head lacks some classes, shuffle it or set data.label_names."
            )
