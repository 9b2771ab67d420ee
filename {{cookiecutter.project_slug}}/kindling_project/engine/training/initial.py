"""Records what the model does before it is trained, for a task that asks for that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from safetensors.numpy import load_file, save

from .. import ranks
from ..batches.batch import Batch
from ..batches.dataset import BatchDataset
from ..errors import UserError
from ..files import replacing
from ..modules.gathering import CachedRows
from ..modules.spreading import wait_for_others
from ..modules.task import BaseTask
from ..pipeline import PreparedData
from ..reports.examples import predictions_for
from ..runs.folder import RunFolder
from ..terminal import say

FILE = "precomputed.safetensors"


def precomputes(task: LightningModule) -> bool:
    return isinstance(task, BaseTask) and type(task).precompute is not BaseTask.precompute


def compared_examples(task: BaseTask, data: PreparedData) -> np.ndarray:
    return data.prepared.rows("test")[: task.compared_rows]


def _batches(data: PreparedData, rows: np.ndarray, device: torch.device) -> Iterator[Batch]:
    batches = data.batches(training=False)
    for shard in data.evaluation_plan(rows):
        yield batches[shard].to(device)  # type: ignore[index]


@torch.no_grad()
def precompute(task: BaseTask, data: PreparedData, splits: tuple[str, ...]) -> None:
    """Sets the task's `initial_values`. Whole batches are dealt, as they are for scoring."""
    found = []
    for own in (data, *data.extra.values()):
        rows = np.concatenate([own.prepared.rows(split) for split in splits])
        for batch in _batches(own, rows, task.device):
            values = task.precompute(batch.inputs).float().cpu()
            wait_for_others(task)
            if not batch.shard.is_filler:
                found.append((batch.shard.seed, batch["row_hashes"], values))
    # If a row has copies, the first batch's value is kept, on any number of devices.
    ordered = sorted((item for own in ranks.all_gather(found) for item in own), key=lambda i: i[0])
    hashes = np.array([number for _, numbers, _ in ordered for number in numbers], np.uint64)
    known, first = np.unique(hashes, return_index=True)
    task.initial_values = (
        known,
        torch.cat([values for *_, values in ordered])[torch.from_numpy(first)],
    )


def load_precomputed(task: BaseTask, run: RunFolder) -> None:
    try:
        stored = load_file(run.path / FILE)
    except OSError as error:
        raise UserError(f"{run.name} has lost {FILE}. Train again, in another run_dir.") from error
    task.initial_values = stored["hashes"], torch.from_numpy(stored["values"].copy())


class BeforeTraining(Callback):
    def __init__(
        self, run: RunFolder, data: PreparedData, is_resumed: bool, is_sharded: bool
    ) -> None:
        self.run = run
        self.data = data
        self.is_resumed = is_resumed
        self.is_sharded = is_sharded

    def on_fit_start(self, trainer: Trainer, task: LightningModule) -> None:
        if not isinstance(task, BaseTask):
            return
        if not self.data.settings.streaming:
            task.cached_rows = CachedRows(cast(BatchDataset, self.data.batches(training=True)))
        if self.is_resumed:
            if precomputes(task):
                load_precomputed(task, self.run)
            return
        with _evaluating(task), trainer.precision_plugin.forward_context():
            if precomputes(task):
                self._precompute(task)
            if task.scores_before_training:
                self._score(task)
            # Under FSDP, one rank cannot generate text by itself.
            if task.compared_rows and not self.is_sharded:
                ranks.on_rank_zero(lambda: self._predict(task))

    def _precompute(self, task: BaseTask) -> None:
        if self.data.settings.streaming:
            raise UserError("This task needs all rows at once. Drop data.streaming=true.")
        say("Running the untrained model on all rows, once.")
        precompute(task, self.data, ("train", "validation", "test"))

        def write() -> None:
            assert task.initial_values is not None
            hashes, values = task.initial_values
            with replacing(self.run.path / FILE) as file:
                file.write(save({"hashes": hashes, "values": values.numpy()}))

        ranks.on_rank_zero(write)

    def _score(self, task: BaseTask) -> None:
        if len(rows := self.data.prepared.rows("test")):
            scores = task.score_batches(_batches(self.data, rows, task.device))
            ranks.on_rank_zero(lambda: self.run.update(initial_scores=scores))

    def _predict(self, task: BaseTask) -> None:
        if len(examples := compared_examples(task, self.data)):
            self.run.update(initial_predictions=predictions_for(task, self.data.prepared, examples))


@contextmanager
def _evaluating(task: BaseTask) -> Iterator[None]:
    modes = {module: module.training for module in task.modules()}
    with torch.no_grad():
        task.eval()
        yield
    for module, mode in modes.items():
        module.training = mode
