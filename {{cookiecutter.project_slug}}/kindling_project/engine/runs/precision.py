"""Chooses the precision of training, of scoring and of predicting."""

import torch
from torch import nn

from ..errors import UserError
from ..modules.blocks import computing_size
from ..modules.task import BaseTask
from .storage import ENTRY, Checkpoint

DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def has_bfloat16(accelerator: str) -> bool:
    """Says whether the hardware computes in bfloat16, rather than emulating it."""
    if accelerator == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return accelerator == "cpu" and any(map(capabilities.get, ("avx512_bf16", "amx_bf16")))


def for_training(accelerator: str, module: nn.Module) -> str:
    """Chooses mixed precision if the hardware has it and the model is large enough to gain.

    An ordinary LightningModule gets Lightning's default, as its code may expect float32.
    """
    if not isinstance(module, BaseTask) or computing_size(module) < 1_000_000:
        return "32-true"
    if accelerator == "cuda":
        return "bf16-mixed" if has_bfloat16(accelerator) else "16-mixed"
    # Depthwise convolutions are slower in bfloat16.
    depthwise = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in module.modules())
    return "bf16-mixed" if has_bfloat16(accelerator) and not depthwise else "32-true"


def hold_frozen(module: nn.Module, dtype: torch.dtype | None) -> None:
    """Keeps a LoRA model's base in the type of autocast, or without one in float32."""
    if dtype is None or getattr(module, "scores_in_float32", False):
        dtype = torch.float32
    for layer in module.modules():
        if hold_in := getattr(layer, "hold_in", None):
            hold_in(dtype)


def for_scoring(saved: Checkpoint, accelerator: str, module: nn.Module) -> str:
    """Returns the precision that a checkpoint was trained in, if this hardware has it.

    The weights are always float32. A checkpoint that names no precision is scored in float32.
    """
    trained = saved[ENTRY].get("precision", "32-true")
    if getattr(module, "scores_in_float32", False):
        return "32-true"
    if trained.startswith("bf16") and has_bfloat16(accelerator):
        return "bf16-mixed"
    return "16-mixed" if trained.startswith("16") and accelerator == "cuda" else "32-true"


def for_predicting(
    bfloat16: bool | str, saved: Checkpoint, module: nn.Module, device: torch.device
) -> torch.dtype | None:
    """Turns predict.py's `bfloat16` into a type for autocast, or None for float32."""
    if bfloat16 == "auto":
        return DTYPES.get(for_scoring(saved, device.type, module))
    if not isinstance(bfloat16, bool):
        raise UserError("bfloat16 must be true, false or auto.")
    return torch.bfloat16 if bfloat16 else None
