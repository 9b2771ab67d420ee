"""Loads pretrained transformers models. Only a project whose tasks use them has this folder."""

from .cpu import speed_up_dropout, turn_off_dropout
from .loading import fine_tuning_rate, grow_embeddings, load_transformer
from .masks import always_mask

__all__ = [
    "always_mask",
    "fine_tuning_rate",
    "grow_embeddings",
    "load_transformer",
    "speed_up_dropout",
    "turn_off_dropout",
]
