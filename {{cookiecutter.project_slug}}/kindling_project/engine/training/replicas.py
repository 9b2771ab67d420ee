"""Makes an ordinary LightningModule's results on several processes those of a single one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from .. import ranks
from ..errors import UserError


class EvaluateAlone(Callback):
    """Lets each process evaluate all rows as if there were no others.

    A module may keep its outputs in a list, and compute a score from them at the end, so only a
    process that has seen every row gets it right. What the module would sum or gather over the
    processes then stays as it is, or each row would count once for each of them.
    """

    def __init__(self) -> None:
        self.changes = ExitStack()

    def _start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        enter = self.changes.enter_context
        enter(_replaced(trainer.strategy, "reduce", _unreduced))
        enter(_replaced(trainer.strategy, "all_gather", _gathered_from_one))
        for metric in pl_module.modules():
            if isinstance(metric, Metric):
                enter(_replaced(metric, "distributed_available_fn", _never))
        enter(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "It is recommended to use .*sync_dist=True")

    def _end(self, *_: object, **__: object) -> None:
        self.changes.close()

    on_validation_start = on_test_start = _start
    on_validation_end = on_test_end = on_exception = _end


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _unreduced(tensor: Tensor, *_: object, **__: object) -> Tensor:
    return tensor


def _gathered_from_one(tensor: Tensor, *_: object, **__: object) -> Tensor:
    return tensor[None]


def _never() -> bool:
    return False


class CheckedGather(Callback):
    """Refuses `all_gather` on shards of different sizes, which would crash or hang the job."""

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        checked = partial(_gather_if_even, trainer.strategy.all_gather)
        trainer.strategy.all_gather = checked  # type: ignore[method-assign]


def _gather_if_even(all_gather: Callable[..., Tensor], tensor: Tensor, **options: object) -> Tensor:
    sizes = [0.0] * ranks.world_size()
    sizes[ranks.rank()] = tensor.numel()
    if options.get("group") in (None, dist.group.WORLD) and len(set(ranks.all_sum(*sizes))) > 1:
        raise UserError(
            "all_gather got tensors of different sizes, as a batch does not divide evenly among "
            "the processes. In a Task, call self.gather_batch instead. Otherwise set drop_last, "
            "with a batch size that is a multiple of the number of processes."
        )
    return all_gather(tensor, **options)


class LateParameters(Callback):
    """Averages the gradients of parameters that were frozen when DDP started, and are no longer.

    DDP ignores them, so each process would train a copy of its own.
    """

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.ignored = [value for value in module.parameters() if not value.requires_grad]

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        late = [value for value in self.ignored if value.requires_grad]
        if not late:
            return
        # As with DDP, a parameter that no process has used keeps a gradient of None.
        users = ranks.all_sum(*(value.grad is not None for value in late))
        gradients = []
        for parameter, count in zip(late, users, strict=True):
            if count and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad is not None:
                gradients.append(parameter.grad.div_(ranks.world_size()))
        requests = [dist.all_reduce(gradient, async_op=True) for gradient in gradients]
        for request in requests:
            request.wait()
