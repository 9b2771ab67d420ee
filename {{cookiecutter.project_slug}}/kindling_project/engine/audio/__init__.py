"""Recordings and their models. Only a project with an audio task has this folder."""

from ..preprocessing.rows import list_column
from .norms import normalise_without_padding, set_clip_lengths
from .recordings import Recordings, model_inputs
from .settings import steady_settings
from .transcripts import find_transcripts
from .waveforms import evaluation_windows, pieces_at_pauses

__all__ = [
    "Recordings",
    "evaluation_windows",
    "find_transcripts",
    "list_column",
    "model_inputs",
    "normalise_without_padding",
    "pieces_at_pauses",
    "set_clip_lengths",
    "steady_settings",
]
