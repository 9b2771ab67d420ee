"""Seeds the global random generators, so that no generator's state needs saving."""

import pickle
import random
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

#: Lightning calls these on each batch, on the data module if it has them and else on the module.
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def seed_globals(seed: int) -> None:
    """Seeds the CPU's generators. torch.manual_seed seeds all devices, at 50 times the cost."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)


def cpu_generator_states() -> bytes:
    """Returns the states of the CPU's generators, in a form that can be compared."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()  # noqa: NPY002
    return pickle.dumps(states)


def restore_cpu_generators(states: bytes) -> None:
    of_python, of_numpy, of_torch = pickle.loads(states)
    random.setstate(of_python)
    np.random.set_state(of_numpy)  # noqa: NPY002
    torch.set_rng_state(torch.from_numpy(of_torch))


def draws_nothing[A, T](function: Callable[[A], T], argument: A) -> tuple[T, bool]:
    """Calls a function. Returns its result, and whether it left the global generators alone."""
    seed_globals(0)
    result = function(argument)
    return result, _next_draws() == _first_draws()


def _next_draws() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand(()).item()  # noqa: NPY002


@cache
def _first_draws() -> tuple[float, ...]:
    seed_globals(0)
    return _next_draws()


class Seeding(Callback):
    """Seeds each training batch from its step and the rank, which makes dropout repeatable."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Seeds the module's own `setup`, and any hooks that see a batch before its step starts."""
        seed_globals(self.seed)
        owners = filter(None, (module, trainer.datamodule))  # type: ignore[attr-defined]
        if any(is_overridden(hook, owner) for owner in owners for hook in TRANSFER_HOOKS):
            plugin = trainer.precision_plugin  # Lightning calls it just before those hooks.
            plugin.convert_input = partial(self._seed_transfer, trainer, plugin.convert_input)  # type: ignore[method-assign]

    def _seed_transfer[A](self, trainer: Trainer, convert: Callable[[A], A], batch: A) -> A:
        if trainer.training:
            numbers = [trainer.current_epoch, trainer.fit_loop.batch_idx + 1, trainer.global_rank]
        else:
            numbers = [trainer._evaluation_loop.batch_progress.current.ready, 1]
        seed_device(trainer.lightning_module, self.seed, *numbers, 0)
        return convert(batch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Gives all ranks the same numbers in an epoch's hooks, which may change the weights."""
        seed_device(pl_module, self.seed, trainer.current_epoch)

    on_train_epoch_end = on_train_epoch_start

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, index: int
    ) -> None:
        seed_device(module, self.seed, trainer.current_epoch, index, trainer.global_rank)


class EvaluationSeeding(Callback):
    """Gives each evaluation the same random numbers, for a module that samples as it evaluates."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def _seed(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        seed_device(pl_module, self.seed, batch_idx, dataloader_idx)

    on_validation_batch_start = on_test_batch_start = _seed


def seed_of(*numbers: int) -> int:
    """A hash of integers is the same in every process, and ten times faster than NumPy's hash."""
    return hash(numbers) % (1 << 32)


def seed_device(module: LightningModule, *numbers: int) -> None:
    """Seeds the generators of the CPU and of the module's device."""
    seed = seed_of(*numbers)
    seed_globals(seed)
    if module.device.type != "cpu":
        torch.get_device_module(module.device).manual_seed(seed)
