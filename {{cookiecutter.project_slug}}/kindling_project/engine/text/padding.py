"""Padded batches, which generation needs."""

import numpy as np
import torch
from torch import Tensor


def pad(sequences: list[np.ndarray], value: int, left: bool = False) -> tuple[Tensor, Tensor]:
    """The sequences as [sequences, longest], and their attention mask."""
    sizes = np.array([len(sequence) for sequence in sequences])
    real = np.arange(sizes.max())[:: -1 if left else 1] < sizes[:, None]
    padded = np.full(real.shape, value)
    padded[real] = np.concatenate(sequences)
    return torch.from_numpy(padded), torch.from_numpy(real).long()
