"""Samples text so that a row's result depends on its own seed, and not on its batch or device."""

from dataclasses import dataclass, field

import numpy as np
import torch
import transformers
from torch import Tensor

from ..errors import UserError


@dataclass
class Sampling:
    #: 0 takes the likeliest token.
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    #: A task is built just after torch has been seeded with the config's `seed`.
    seed: int = field(default_factory=torch.initial_seed)

    def __post_init__(self) -> None:
        if self.temperature < 0 or not 0 < self.top_p <= 1 or (self.top_k or 1) < 1:
            raise UserError("task.temperature and .top_k must be positive, and .top_p at most 1.")
        if not self.temperature and (self.top_p < 1 or self.top_k):
            raise UserError("task.top_p and task.top_k need a task.temperature above 0.")

    def processors(self, row_seeds: list[int]) -> transformers.LogitsProcessorList:
        steps = [transformers.TemperatureLogitsWarper(float(self.temperature))]
        if self.top_k:
            steps.append(transformers.TopKLogitsWarper(self.top_k))
        if self.top_p < 1:
            steps.append(transformers.TopPLogitsWarper(self.top_p))
        generators = [np.random.default_rng([self.seed, seed % 2**64]) for seed in row_seeds]

        def draw(tokens: Tensor, scores: Tensor) -> Tensor:
            """Leaves only the drawn token, which greedy decoding then takes."""
            totals = scores.double().softmax(1).cumsum(1)
            points = totals.new_tensor([[generator.random()] for generator in generators])
            drawn = torch.searchsorted(totals, points * totals[:, -1:], right=True)
            return torch.full_like(scores, -torch.inf).scatter_(1, drawn, 0)

        return transformers.LogitsProcessorList([*steps, draw])
