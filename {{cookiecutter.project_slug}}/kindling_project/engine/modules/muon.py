"""Muon as a single optimizer for a whole model. torch's own takes only matrices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT


class Muon(Optimizer):
    """Uses torch's Muon for the weights of hidden linear layers, and its AdamW for all else.

    Muon's update is scaled to the size of AdamW's, so one `lr` and `weight_decay` suit both.
    A Task passes its `model`. Without that, every matrix gets Muon, embeddings included.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        model: nn.Module | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.hidden = None
        if model is not None:
            linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
            self.hidden = {layer.weight for layer in linear[:-1]}

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            shared = {"lr": group["lr"], "weight_decay": group["weight_decay"]}
            matrices = [p for p in group["params"] if self._is_hidden(p)]
            others = [p for p in group["params"] if not self._is_hidden(p)]
            if matrices:
                scaled = {"momentum": group["momentum"], "adjust_lr_fn": "match_rms_adamw"}
                self._step_with(torch.optim.Muon(matrices, **shared, **scaled))
            if others:
                self._step_with(torch.optim.AdamW(others, **shared))
        return loss

    def _is_hidden(self, parameter: nn.Parameter) -> bool:
        return parameter.ndim == 2 and (self.hidden is None or parameter in self.hidden)

    def _step_with(self, optimizer: Optimizer) -> None:
        """Lends the optimizer this one's state, which is what checkpoints store."""
        optimizer.state = self.state
        optimizer.step()
