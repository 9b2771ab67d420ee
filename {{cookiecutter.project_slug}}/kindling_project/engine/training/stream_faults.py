"""Watches a stream for rows that cannot be used."""

import itertools
import json
from pathlib import Path

from lightning import Callback, LightningModule, Trainer

from .. import ranks
from ..batches.stream import StreamShard
from ..errors import UserError
from ..files import writing
from .loss import shard_of


class StreamFaults(Callback):
    """Lists the rows of a stream that could not be used, and stops if they are many."""

    def __init__(self, path: Path, limit: float) -> None:
        self.path = path
        #: The fraction of the rows that may be unusable.
        self.limit = limit
        self.rows = 0
        self.faults = 0

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, index: int
    ) -> None:
        shard = shard_of(batch, index, trainer)
        assert isinstance(shard, StreamShard)
        rows, faults = ranks.all_sum(len(shard.place), len(shard.dropped))
        self.rows += int(rows)
        self.faults += int(faults)
        dropped = ranks.gather(shard.dropped) if faults else []
        if dropped:  # Only rank 0 gets them.
            with writing(self.path), self.path.open("a", encoding="utf-8") as file:
                for row, reason in itertools.chain(*dropped):
                    file.write(json.dumps({"row": row, "reason": reason}) + "\n")
        if self.faults > max(100, self.limit * self.rows):
            raise UserError(
                f"{self.faults:,} of the stream's last {self.rows:,} rows cannot be used: see "
                f"{self.path}. If some classes are missing from the stream's first rows, shuffle "
                "it or set data.label_names."
            )
