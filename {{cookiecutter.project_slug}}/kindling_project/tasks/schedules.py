"""Learning rates as a function of the step alone, so a run can be resumed or extended."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ..engine.errors import check_choice

DECAYS = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def warmup_then_decay(
    optimizer: Optimizer, total_steps: int, decay: str, warmup: float
) -> LambdaLR:
    """`warmup` is a share of all steps if it is below 1, else a number of steps."""
    check_choice("scheduler.decay", decay, DECAYS)
    rising = round(warmup * total_steps if warmup < 1 else warmup)

    def factor(step: int) -> float:
        if step < rising:
            return (step + 1) / (rising + 1)
        return DECAYS[decay](min(1, (step - rising) / max(1, total_steps - rising)))

    return LambdaLR(optimizer, factor)
