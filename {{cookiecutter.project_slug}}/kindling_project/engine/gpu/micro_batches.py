"""Finds `trainer.accumulate_grad_batches=auto`, by trying a step on the data's largest batch."""

import gc

import numpy as np
import torch

from .. import ranks
from ..batches.batch import Shard
from ..batches.dataset import BatchDataset
from ..batches.evaluation import token_counts
from ..errors import UserError
from ..modules.task import BaseTask
from ..pipeline import PreparedData

#: This much of a GPU's memory is kept free, for fragmentation and for communication.
HEADROOM = 0.1


def fewest_that_fit(
    task: BaseTask, data: PreparedData, device: torch.device, dtype: torch.dtype | None
) -> int:
    """Returns the first of 1, 2, 4 and so on at which all ranks' memory holds a step."""
    prepared, batch_size = data.prepared, data.settings.batch_size
    rows, lengths = prepared.rows("train"), token_counts(prepared.examples)
    if lengths is not None:
        rows = rows[np.argsort(-lengths[rows], kind="stable")]
    rows = rows[:batch_size]
    batches = BatchDataset(prepared.examples, prepared.encoder, True, prepared.rows("train"))
    task.to(device)
    count = 1
    while True:
        parts = count * ranks.world_size()
        shard = Shard(rows, np.ones(len(rows)), (0,), ranks.rank(), parts)
        if len(shard.index) == 1 and batch_size >= 2 * parts:
            shard.double()
        [failures] = ranks.all_sum(not _fits(task, batches[shard].to(device).inputs, shard, dtype))
        if not failures:
            return count
        if parts >= batch_size:
            raise UserError(
                "Even one row at a time does not fit into the GPU's memory. Set "
                "task.activation_checkpointing=true, shorten the rows, or use trainer=fsdp."
            )
        count = min(2 * count, batch_size)


def _fits(task: BaseTask, inputs: object, shard: Shard, dtype: torch.dtype | None) -> bool:
    buffers = {buffer: buffer.clone() for buffer in task.buffers()}
    try:
        _try_steps(task, inputs, shard, dtype)
        return True
    except torch.OutOfMemoryError:
        return False
    finally:
        task.zero_grad()
        for buffer, saved in buffers.items():  # BatchNorm must not remember these rows.
            buffer.data.copy_(saved)
        gc.collect()
        torch.cuda.empty_cache()


def _try_steps(task: BaseTask, inputs: object, shard: Shard, dtype: torch.dtype | None) -> None:
    """Takes two steps, as the second must also hold the first one's gradients."""
    reserved = 0
    if task.device.type == "cuda":
        # Adam keeps two numbers for each weight that it trains, and DDP a third.
        copies = 2 if ranks.world_size() == 1 else 3
        reserved = copies * sum(each.nbytes for each in task.parameters() if each.requires_grad)
        reserved += int(HEADROOM * torch.cuda.get_device_properties(task.device).total_memory)
    ballast = torch.empty(reserved, dtype=torch.uint8, device=task.device)
    for _ in range(2):
        with torch.autocast(task.device.type, dtype, enabled=dtype is not None):
            loss = task._step(inputs, shard)["loss"]
        loss.backward()
    del ballast
