"""Learning rate schedules. They depend on the step alone, so a run can be resumed or extended."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ..engine import UserError

DECAYS = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def warmup_then_decay(
    optimizer: Optimizer, total_steps: int, decay: str, warmup: float
) -> LambdaLR:
    """`warmup` is a fraction of all steps if it is below 1, and otherwise a number of steps."""
    if decay not in DECAYS:
        raise UserError(f"scheduler.decay={decay} is not known. Choose from: {', '.join(DECAYS)}.")
    warmup_steps = round(warmup * total_steps if warmup < 1 else warmup)

    def factor(step: int) -> float:
        if step < warmup_steps:
            return (step + 1) / (warmup_steps + 1)
        progress = (step - warmup_steps) / max(1, total_steps - warmup_steps)
        return DECAYS[decay](min(1, progress))

    return LambdaLR(optimizer, factor)
