"""Seeds the global random generators, so that no generator's state needs saving."""

import random
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer


def seed_globals(seed: int) -> None:
    """torch.manual_seed would also visit every kind of device, at 50 times the cost."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)


class Seeding(Callback):
    """Dropout is seeded from the step and the rank."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, index: int
    ) -> None:
        # A hash of whole numbers is the same in every process, and ten times quicker than NumPy's.
        seed = hash((self.seed, trainer.current_epoch, index, trainer.global_rank)) % (1 << 32)
        seed_globals(seed)
        if module.device.type != "cpu":
            torch.get_device_module(module.device).manual_seed(seed)
