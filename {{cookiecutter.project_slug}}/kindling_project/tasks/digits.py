"""The 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI; CC BY 4.0)."""

import numpy as np
from datasets import Dataset
from sklearn.datasets import load_digits

from ..engine import vision


def digits() -> Dataset:
    source = load_digits()
    images = (source.images * 255 / 16).round().astype(np.uint8)
    return vision.dataset_of_arrays(images, source.target)
