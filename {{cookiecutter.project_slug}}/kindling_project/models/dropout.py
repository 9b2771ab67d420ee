"""Dropout that is quick on a CPU, where torch's own takes a fifth of a small encoder's step."""

import torch
from torch import Tensor, nn


class QuickDropout(nn.Dropout):
    """Cuts each 64-bit random number into four draws, in place of one number for each element."""

    def forward(self, input: Tensor) -> Tensor:
        eager_on_cpu = input.is_cpu and not torch.compiler.is_compiling()
        if not (self.training and 0 < self.p < 1 and eager_on_cpu):
            return super().forward(input)
        bits = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: input.numel()].view(input.shape)
        kept = draws >= min(round(self.p * 2**16), 2**16 - 1) - 2**15
        return input * kept.to(input.dtype).div_(1 - self.p)


def quicken_dropout(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, QuickDropout(child.p))
