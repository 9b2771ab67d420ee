"""Writes sharded checkpoints in the background. Each rank writes its own shards.

The .ckpt file is replaced only when all shards are on the disk, so a kill leaves the earlier one.
"""

import copy
import itertools
import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import ranks
from ..errors import UserError
from ..files import writing
from ..runs.shards import SHARDS
from ..runs.storage import AtomicCheckpointIO, Checkpoint

#: torch holds a file's bytes in memory while it writes, so a rank's files have about this size.
FILE_BYTES = 1 << 25
#: Uploads a rank's files for a folder of shards. This is RunFolder.send_shards.
Send = Callable[[list[Path], Path], None]


class ShardWriter:
    def __init__(self, files: AtomicCheckpointIO) -> None:
        self.files = files
        self.thread = ThreadPoolExecutor(1)
        # The thread has its own group, so that its collectives never mix with those of training.
        self.group = ranks.new_host_group()

    def start(self, checkpoint: Checkpoint, path: Path, send: Send, may_copy: bool) -> None:
        """Without `may_copy`, the tensors must stay as they are until the files are written."""
        if path in self.files.unfinished:
            self.files.unfinished.pop(path).result()
        folder = path.with_suffix(f".{ranks.on_rank_zero(lambda: uuid.uuid4().hex[:12])}.shards")
        tensors: dict[str, Any] = {}
        rest = copy.deepcopy(_take_shards(checkpoint, "", tensors, {})) | {SHARDS: folder.name}
        sizes = (each.nbytes // ranks.world_size() for each in tensors.values())
        numbers = [1 + total // FILE_BYTES for total in itertools.accumulate(sizes)]
        partial = folder.with_name(f".{folder.name}.partial")
        writer = dcp.HuggingFaceStorageWriter(
            str(partial), dict(zip(tensors, numbers, strict=True)), save_distributed=True
        )
        if may_copy:
            tensors = writer.stage(tensors)

        def save() -> None:
            try:
                dcp.save(tensors, storage_writer=writer, process_group=self.group)
            except dcp.CheckpointException as error:
                for cause, _trace in error.failures.values():
                    if isinstance(cause, OSError):
                        with writing(path):
                            raise cause from None
                raise
            send(sorted(partial.glob(f"shard-{ranks.rank() + 1:05d}-*")), folder)

        def commit() -> None:
            if ranks.rank() == 0:
                with writing(path):
                    partial.rename(folder)
                self.files.write(rest, path)

        def work() -> None:
            if self._on_all(save):
                self._on_all(commit)
            shutil.rmtree(partial, ignore_errors=True)
            tensors.clear()

        self.files.unfinished[path] = self.thread.submit(work)

    def _on_all(self, action: Callable[[], None]) -> bool:
        """Says whether an action has succeeded on all ranks. If not, all keep the error."""
        error = None
        try:
            action()
        except UserError as caught:
            error = caught
        errors: list[Any] = [None] * ranks.world_size()
        dist.all_gather_object(errors, error, group=self.group)
        self.files.error = self.files.error or next(filter(None, errors), None)
        return not any(errors)


def _take_shards(value: Any, place: str, tensors: dict[str, Any], keys: dict[int, str]) -> Any:
    """Moves the sharded tensors into `tensors`, and leaves a reference to each."""
    if isinstance(value, DTensor):
        key = keys.setdefault(id(value), place)  # Tied weights are stored once.
        tensors[key] = value.detach()
        return {SHARDS: key, "shape": list(value.shape)}
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, dict | list):
        value = copy.copy(value)
        for name in value if isinstance(value, dict) else range(len(value)):
            value[name] = _take_shards(value[name], f"{place}.{name}".lstrip("."), tensors, keys)
    return value
