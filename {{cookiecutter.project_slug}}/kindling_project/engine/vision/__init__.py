"""What the image tasks share. Only a project with an image task has this folder."""

from .backbones import is_timm, load_classifier, load_timm
from .cached_images import dataset_of_arrays
from .layers import GridPool, Normalise, freeze_batchnorm
from .mixing import mix
from .pixels import centre_crop
from .square_images import SharedImages, SquareImages, apply_transforms

__all__ = [
    "GridPool",
    "Normalise",
    "SharedImages",
    "SquareImages",
    "apply_transforms",
    "centre_crop",
    "dataset_of_arrays",
    "freeze_batchnorm",
    "is_timm",
    "load_classifier",
    "load_timm",
    "mix",
]
