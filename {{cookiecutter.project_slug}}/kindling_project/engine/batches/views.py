"""Shows the cached examples as a `DatasetDict`, without copying them."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, DatasetDict, DatasetInfo, Features
from datasets.table import InMemoryTable

from ..errors import UserError
from ..fingerprints import digest
from ..preparation.prepare import Prepared
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Columns, Examples, Rows

#: The engine's own columns, which the splits do not show.
HIDDEN = ("key", "answer", "reason")


def view_splits(prepared: Prepared, rows: dict[str, np.ndarray]) -> DatasetDict:
    """Returns a view for each split in `rows`, which has their example numbers.

    The column `index` points into the input rows.
    """
    table = prepared.examples.table
    table = table.drop([name for name in HIDDEN if name in table.column_names])
    features = Features.from_arrow_schema(table.schema.remove_metadata())
    target = prepared.encoder.target
    if target and target.kind == "classes" and "label" in features:
        features["label"] = ClassLabel(names=target.names)
    splits = DatasetDict()
    for name, numbers in rows.items():
        splits[name] = Dataset(
            table,
            info=DatasetInfo(features=features),
            indices_table=InMemoryTable(pa.table({"indices": numbers.astype(np.uint64)})),
            fingerprint=digest(prepared.folder.name, name, len(numbers)),
        )
    preprocessor = prepared.encoder.preprocessor
    if type(preprocessor).decode is not Preprocessor.decode:
        # set_transform pickles and hashes its function, so the data is bound only afterwards.
        decode = partial(_decode, names=table.column_names)
        splits.set_transform(decode, ["index"])
        decode.keywords.update(preprocessor=preprocessor, examples=prepared.examples)
    return splits


def _decode(
    batch: Columns, preprocessor: Preprocessor, examples: Examples, names: list[str]
) -> Columns:
    numbers = pc.index_in(pa.array(batch["index"]), examples.column("index")).to_numpy()
    return preprocessor.decode(Rows(examples, numbers), names)


def example_numbers(split: Dataset, prepared: Prepared) -> np.ndarray:
    """Returns the examples in a split, which may have been filtered, selected or shuffled."""
    if not len(split):
        return np.zeros(0, int)
    cached = prepared.examples.column("index")
    is_view = split._indices is not None and "index" in split.column_names
    if not (is_view and split.data.column("index").equals(cached)):
        raise UserError(
            "A split has been changed by `map`, which would affect neither the batches nor "
            "predict.py. Change the columns in the preprocessor's `encode` instead. A split can "
            "be filtered, selected and shuffled."
        )
    return split._indices.column(0).to_numpy().astype(int)
