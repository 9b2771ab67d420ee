"""What earlier runs have decided about a job's splits."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import xxhash

from .inheriting import REASON
from .lineage import Lineage
from .splits import DROPPED, SPLITS, STRADDLES


@dataclass
class OwnSplits:
    """A run that has begun keeps the splits of its splits.csv.

    The splits then depend neither on its init_from nor on how a later release would draw them.
    The data's fingerprint shows whether they still belong to the same rows.
    """

    file: Path
    #: What the run's data report said about init_from.
    warnings: list[str]
    #: Whether the run has an init_from.
    inherits: bool
    #: The number of lanes that the run's stream has.
    stream_lanes: int = 1

    @property
    def state(self) -> object:
        with self.file.open("rb") as file:
            state = xxhash.xxh3_128()
            while block := file.read(1 << 24):
                state.update(block)
        return state.hexdigest(), self.warnings

    def held_out_hashes(self) -> dict[str, np.ndarray]:
        """Returns the rows that the run's ancestors held out, which a stream must keep skipping."""
        file = self.file.with_name("lineage.parquet")
        return Lineage.read(file).held_out_hashes() if self.inherits and file.exists() else {}

    def read(self, count: int, usable: np.ndarray) -> np.ndarray | None:
        """Returns the splits of the rows numbered `usable`.

        Returns None if the file does not fit the data, which has `count` rows.
        """
        try:
            table = read_listing(self.file, ["split", "reason"])
        except (OSError, pa.ArrowException):
            return None
        if len(table) != count:
            return None
        table = table.take(usable)
        splits = split_numbers(table)
        dropped_for_good = pc.is_in(table["reason"], pa.array([REASON, STRADDLES])).to_numpy()
        if ((splits == DROPPED) & ~dropped_for_good).any():
            return None  # A row that was unusable then is usable now.
        return splits


@dataclass
class Ancestors:
    """A new run inherits from the run of its `init_from`."""

    lineage: Lineage
    #: Whether that run had the same fold, which is the only way that a fold can be inherited.
    same_fold: bool

    @property
    def state(self) -> object:
        hashes = pd.util.hash_pandas_object(self.lineage.table, index=False).to_numpy()
        return xxhash.xxh3_128_hexdigest(hashes.tobytes()), self.lineage.caveats, self.same_fold

    def held_out_hashes(self) -> dict[str, np.ndarray]:
        return self.lineage.held_out_hashes()


def read_listing(file: Path, columns: list[str]) -> pa.Table:
    """Reads some columns of a splits.csv as text."""
    parsing = pyarrow.csv.ParseOptions(newlines_in_values=True)
    types = dict.fromkeys(columns, pa.string())
    converting = pyarrow.csv.ConvertOptions(column_types=types, include_columns=columns)
    return pyarrow.csv.read_csv(file, parse_options=parsing, convert_options=converting)


def split_numbers(listing: pa.Table) -> np.ndarray:
    """Returns each row's split as an index into SPLITS."""
    numbers = pc.index_in(listing["split"], pa.array(SPLITS)).fill_null(DROPPED)
    return numbers.to_numpy().astype(np.int8)
