"""The config's optimizer, with groups of parameters that suit a pretrained model."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: The rate of a model's new parameters is raised no further than this.
MOST_NEW_LR = 2e-3


def grouped_optimizer(
    make: Callable[..., torch.optim.Optimizer], task: Any, new_lr_factor: float, may_fuse: bool
) -> torch.optim.Optimizer:
    """Biases and norms get no weight decay. The optimizer is fused, where it can be."""
    new = getattr(task.model, "new_parameters", ())
    groups: dict[tuple[bool, bool], list[Tensor]] = {}
    for name, parameter in task.named_parameters():
        if parameter.requires_grad:
            kind = (parameter.ndim > 1, name.removeprefix("model.") in new)
            groups.setdefault(kind, []).append(parameter)

    arguments = inspect.signature(make).parameters
    options: dict[str, Any] = {}
    if may_fuse and "fused" in arguments and arguments["fused"].default is None:
        options["fused"] = True
    if "lr" in arguments and arguments["lr"].default == "auto":
        options["lr"] = getattr(task.model, "learning_rate", 1e-3)
    optimizer = make([{"params": group} for group in groups.values()], **options)

    for (decays, is_new), group in zip(groups, optimizer.param_groups, strict=True):
        if is_new and group["lr"] < MOST_NEW_LR:
            group["lr"] = min(MOST_NEW_LR, group["lr"] * new_lr_factor)
        if not decays and "weight_decay" in group:
            group["weight_decay"] = 0.0
    return optimizer
