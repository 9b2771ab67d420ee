"""Collects what `step` returned for a whole split, on rank 0 and in the order of the rows."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities.data import extract_batch_size
from lightning_utilities import apply_to_collection
from torch import Tensor

from .. import ranks
from ..batches.batch import Shard
from ..memory import Trimmer

#: What a task's `step` and `predict` return: tensors or lists by name, with an item for each row.
Outputs = dict[str, Any]


class _Step(NamedTuple):
    examples: np.ndarray
    loss_terms: float
    outputs: Outputs
    scalars: dict[str, float]


def pop_scalars(outputs: Outputs) -> dict[str, Tensor | float]:
    """Removes and returns the outputs that are one number for the whole batch, but for `loss`."""
    names = [name for name, value in outputs.items() if name != "loss" and _is_scalar(value)]
    return {name: outputs.pop(name) for name in names}


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


class OutputCollector:
    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.plain_rows = 0
        self.trim = Trimmer()

    def add(self, outputs: Outputs, inputs: object, shard: Shard | None) -> None:
        if shard is not None and shard.is_filler:
            return
        outputs = apply_to_collection(outputs, Tensor, Tensor.cpu)
        scalars = {name: float(value) for name, value in pop_scalars(outputs).items()}
        if shard is None:
            self._add_plain(outputs, scalars, inputs)
        else:
            if "losses" in outputs and len(outputs["losses"]) != len(shard.index):
                outputs["losses"] = _mean_of_each_row(outputs["losses"], shard.row_terms)
            self.steps.append(_Step(shard.index, shard.loss_terms, outputs, scalars))
        self.trim()

    def _add_plain(self, outputs: Outputs, scalars: dict[str, float], inputs: Any) -> None:
        """Numbers the rows of a plain DataLoader as a DistributedSampler assigns them."""
        lengths = [len(values) for name, values in outputs.items() if name != "loss"]
        count = min(lengths) if lengths else extract_batch_size(inputs)
        local_rows = np.arange(self.plain_rows, self.plain_rows + count)
        self.plain_rows += count
        examples = local_rows * ranks.world_size() + ranks.rank()
        self.steps.append(_Step(examples, count, outputs, scalars))

    def gather(self) -> tuple[Outputs, dict[str, float]]:
        """Returns all ranks' outputs with their `example` numbers, and the mean of each scalar.

        Only rank 0 gets them.
        """
        steps = [step for rank_steps in ranks.gather(self.steps) for step in rank_steps]
        if not steps:
            return {}, {}
        examples = np.concatenate([step.examples for step in steps])
        order = np.argsort(examples)
        counted = [step for step in steps if step.loss_terms]
        total = math.fsum(float(step.outputs["loss"]) * step.loss_terms for step in counted)
        outputs: Outputs = {"example": examples[order]}
        for name in steps[0].outputs.keys() - {"loss"}:
            parts = [step.outputs.pop(name) for step in steps]
            if isinstance(parts[0], Tensor):
                outputs[name] = _concatenate_in_order(parts, order)
            else:
                items = [item for part in parts for item in part]
                outputs[name] = [items[row] for row in order]
        outputs["loss"] = total / max(1, sum(step.loss_terms for step in counted))
        return outputs, _scalar_means(counted)


def _scalar_means(steps: list[_Step]) -> dict[str, float]:
    """Weights each step's scalars as its loss is weighted."""
    means = {}
    for name in dict.fromkeys(name for step in steps for name in step.scalars):
        having = [step for step in steps if name in step.scalars]
        total = math.fsum(step.scalars[name] * step.loss_terms for step in having)
        means[name] = total / sum(step.loss_terms for step in having)
    return means


def _mean_of_each_row(losses: Tensor, terms: np.ndarray) -> Tensor:
    """Turns one loss for each term, such as each token, into one for each row."""
    if len(losses) != terms.sum():
        raise ValueError("`losses` needs an item for each row, or one for each loss term.")
    rows = np.repeat(np.arange(len(terms)), terms.astype(int))
    return torch.from_numpy(np.bincount(rows, losses.numpy(), len(terms)) / terms.clip(1))


def _concatenate_in_order(parts: list[Tensor], order: np.ndarray) -> Tensor:
    """Returns torch.cat(parts)[order]. It empties `parts` as it goes, to avoid a second copy."""
    if sum(map(len, parts)) != len(order):
        raise ValueError("Each output of `step`, except `loss`, needs an item for each row.")
    places = list(torch.from_numpy(np.argsort(order)).split([len(part) for part in parts]))
    result = parts[0].new_empty(len(order), *parts[0].shape[1:])
    trim = Trimmer()
    while parts:
        result[places.pop()] = parts.pop().to(result.dtype)
        trim()
    return result
