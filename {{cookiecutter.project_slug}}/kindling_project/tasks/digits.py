"""The 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI; CC BY 4.0)."""

import numpy as np
from datasets import Dataset
from sklearn.datasets import load_digits

from ..engine.sources.records import from_records


def digits() -> Dataset:
    source = load_digits()
    images = (source.images * 255 / 16).round().astype(np.uint8)
    rows = ({"image": i, "label": label} for i, label in zip(images, source.target, strict=True))
    return Dataset(next(from_records(rows, len(images))))
