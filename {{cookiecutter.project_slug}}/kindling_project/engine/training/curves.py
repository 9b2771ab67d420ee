"""Measures what a run logs beside its loss: rates, gradient norms, speed and a Task's numbers."""

import itertools
import time

import torch
from lightning import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from .. import ranks
from ..batches.batch import Shard
from ..modules.task import BaseTask
from .position import steps_done


class Curves(Callback):
    """TrainingLoss hands it each batch's shard, and takes its values when they are due."""

    def __init__(self, every: int) -> None:
        #: The number of steps between two logs.
        self.every = every
        #: A Task's numbers that are still on the device, each with its name and its weight.
        self.pending: list[tuple[str, torch.Tensor, float]] = []
        #: For each of those names, the weighted sum since the last log and the sum of the weights.
        self.sums: dict[str, list[float]] = {}
        #: The gradient norms of the step at `norms_step`.
        self.norms: dict[str, torch.Tensor] = {}
        self.norms_step = 0
        self._restart_clock()

    def state_dict(self) -> dict[str, list[float]]:
        return self.sums

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self.sums = state

    def _restart_clock(self, *_: object, **__: object) -> None:
        self.rows, self.since = 0, time.perf_counter()

    on_train_start = on_validation_end = _restart_clock

    def add(self, module: LightningModule, shard: Shard) -> None:
        self.rows += shard.rows
        if isinstance(module, BaseTask) and shard.weight:
            self.pending += [(name, value, shard.weight) for name, value in module.scalars.items()]

    def on_before_optimizer_step(
        self, trainer: Trainer, module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Measures the gradient before any clipping, but only at a step that may be logged."""
        step = steps_done(trainer) + 1
        if step % self.every and step != trainer.max_steps and not trainer.is_last_batch:
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        gradients = [p.grad for p in parameters if p.grad is not None]
        if not gradients:
            return
        norm = torch.nn.utils.get_total_norm(gradients)
        if step != self.norms_step:
            self.norms, self.norms_step = {}, step
        # Under FSDP, `full_tensor` combines the shards' norms.
        name = _per_optimizer("grad_norm", trainer, optimizer)
        self.norms[f"train/{name}"] = getattr(norm, "full_tensor", norm.detach)()

    def collect(self, module: LightningModule) -> None:
        """Adds all ranks' pending numbers to rank 0's sums."""
        if not isinstance(module, BaseTask):
            return
        pending, self.pending = self.pending, []
        own = [(name, float(value), weight) for name, value, weight in pending]
        for name, value, weight in itertools.chain(*ranks.gather(own)):
            sums = self.sums.setdefault(name, [0.0, 0.0])
            sums[0] += value * weight
            sums[1] += weight

    def take(self, trainer: Trainer) -> dict[str, float]:
        """Returns the values since the last call, by their columns in history.csv."""
        values = _rates(trainer)
        values |= {f"train/{name}": total / weight for name, (total, weight) in self.sums.items()}
        if self.norms_step == steps_done(trainer):
            values |= {name: float(norm) for name, norm in self.norms.items()}
        [rows] = ranks.all_sum(self.rows)
        values["train/rows_per_second"] = round(rows / (time.perf_counter() - self.since), 1)
        self.sums = {}
        self._restart_clock()
        return values


def _rates(trainer: Trainer) -> dict[str, float]:
    """Returns `lr`, which is the lowest rate, and each group's if there are several."""
    rates = {}
    for optimizer in trainer.optimizers:
        for number, group in enumerate(optimizer.param_groups):
            if any(parameter.requires_grad for parameter in group["params"]):
                name = _per_optimizer(f"group_{number}", trainer, optimizer)
                rates[f"lr/{name}"] = float(group["lr"])
    if not rates:
        return {}
    groups = sum(len(optimizer.param_groups) for optimizer in trainer.optimizers)
    return {"lr": min(rates.values())} | (rates if groups > 1 else {})


def _per_optimizer(name: str, trainer: Trainer, optimizer: Optimizer) -> str:
    if len(trainer.optimizers) == 1:
        return name
    return f"optimizer_{trainer.optimizers.index(optimizer)}_{name}"
