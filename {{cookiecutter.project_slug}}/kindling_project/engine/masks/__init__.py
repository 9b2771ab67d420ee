"""Masks and the images that they belong to. Only a project with segmentation has this folder."""

from .classes import IGNORED
from .masked_images import MaskedImages, overlay_picture
from .tiles import largest_logits, mask_file, tiled_logits

__all__ = [
    "IGNORED",
    "MaskedImages",
    "largest_logits",
    "mask_file",
    "overlay_picture",
    "tiled_logits",
]
