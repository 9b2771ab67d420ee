"""MixUp and CutMix from torchvision, with the same result on any number of devices."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import UserError
from ..preprocessing.rows import Rows
from ..preprocessing.targets import Target
from ..seeding import seed_globals, seed_of


def mix(
    load: Callable[[Rows], Tensor], rows: Rows, target: Target, mixup: float, cutmix: float
) -> tuple[Tensor, Tensor]:
    """Mixes each row with the one before it in the global batch. Returns images and soft labels.

    `load` gives rows' images as uint8 [rows, height, width, 3]. `mixup` and `cutmix` are the alphas
    of their Beta distributions. If both are above 0, each batch gets one of the two at random.
    """
    from torchvision.transforms import v2  # It takes a second to import.

    if min(mixup, cutmix) < 0:
        raise UserError("preprocessor.mixup and preprocessor.cutmix must be 0 or more.")
    # torchvision mixes each item with the one before it, so each row is put after its partner.
    loaded = rows.after_previous()
    images = load(loaded).permute(0, 3, 1, 2).float()
    labels = target.collate(loaded)
    soft = functional.one_hot(labels, target.width) if target.kind == "classes" else labels
    alphas = {v2.MixUp: mixup, v2.CutMix: cutmix}
    seed_globals(seed_of(*rows.seed))
    transform = v2.RandomChoice(
        [kind(alpha=float(alpha)) for kind, alpha in alphas.items() if alpha]
    )
    images, soft = transform(images, soft.float().reshape(len(labels), -1))
    own = slice(None) if loaded is rows else slice(1, None, 2)
    images = images[own].round_().to(torch.uint8).permute(0, 2, 3, 1).contiguous()
    return images, soft[own, 0] if target.kind == "regression" else soft[own]
