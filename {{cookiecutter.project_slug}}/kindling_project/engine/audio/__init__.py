"""Recordings and their models. Only a project with an audio task has this folder."""

from .norms import normalise_without_padding, set_clip_lengths
from .recordings import Recordings, model_inputs
from .waveforms import evaluation_windows

__all__ = [
    "Recordings",
    "evaluation_windows",
    "model_inputs",
    "normalise_without_padding",
    "set_clip_lengths",
]
