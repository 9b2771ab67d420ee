"""Watches a stream for rows that cannot be used, and notes how far its lanes have been read."""

import itertools
import json
from pathlib import Path

from lightning import Callback, LightningModule, Trainer

from .. import ranks
from ..batches.lane_reading import Bookmark, Bookmarks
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
        if shard.part < ranks.world_size():  # This is the first micro-batch of its step.
            self.rows += len(shard.batch)
            self.faults += shard.faults
        dropped = ranks.gather(shard.dropped) if shard.faults else []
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


class StreamBookmarks(Callback):
    """Keeps the lanes' bookmarks in each checkpoint, so that a resumed run need not reread."""

    def __init__(self, bookmarks: Bookmarks) -> None:
        #: The loader's own dictionary. It is filled before the workers start.
        self.bookmarks = bookmarks

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: object, index: int
    ) -> None:
        shard = shard_of(batch, index, trainer)
        assert isinstance(shard, StreamShard)
        self.bookmarks.update(shard.bookmarks)

    def state_dict(self) -> dict[str, list[tuple[int, ...]]]:
        """Lightning calls this on all ranks. Each has the bookmarks of its own lanes."""
        entries = sorted(item for own in ranks.all_gather(self.bookmarks) for item in own.items())
        return {"lanes": [(*key, *bookmark) for key, bookmark in dict(entries).items()]}

    def load_state_dict(self, state_dict: dict[str, list[tuple[int, ...]]]) -> None:
        for source, lane, *bookmark in state_dict["lanes"]:
            self.bookmarks[source, lane] = Bookmark(*bookmark)
