"""The rows that a run and its ancestors trained on or held out, as its lineage.parquet has them.

A run that starts from another's weights finds those rows again in its own data. See inheriting.py
for what that means for its splits.

Each entry has a `split` and hashes of a row's `content`, `id`, `group` and `shared` file. `inputs`
names the columns that went into `content`. Where it is BY_ID, only the id is known.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..files import replacing
from ..preprocessing.rows import Stats
from ..preprocessing.torch_dataset import TorchRows
from ..settings import DataSettings
from .identities import OCCURRENCE, Identities, hash_rows
from .splits import DROPPED, TRAIN

BY_ID = "[]"
HASHES = ("content", "id", "group", "shared")
#: Ids are trusted to find edited rows if this fraction of the recognised rows have kept theirs.
STABLE_IDS = 0.9


class RowHistory(NamedTuple):
    """What the earlier runs did with some rows. Each array has one entry for each row."""

    trained: np.ndarray
    #: VALIDATION or TEST, or TRAIN if it was not held out.
    held_in: np.ndarray
    #: Whether its group, or the file that it shares, was trained on.
    tie_trained: np.ndarray
    #: The split in which that group or file was held out, or TRAIN if it was not.
    tie_held_in: np.ndarray
    #: Whether only its id or its number suggests that it is an earlier row.
    guessed: np.ndarray
    #: How many of the rows that were trained on are not among these rows.
    missing: int


def entries(inputs: str, splits: np.ndarray, **hashes: np.ndarray) -> pd.DataFrame:
    """Returns the entries of the rows that were not dropped. A hash that is not given is 0."""
    columns = {name: hashes.get(name, np.zeros(len(splits), np.uint64)) for name in HASHES}
    table = pd.DataFrame(columns | {"split": splits.astype(np.int8)})
    return table.assign(inputs=pd.Categorical([inputs]).repeat(len(table)))[splits != DROPPED]


@dataclass
class Lineage:
    table: pd.DataFrame = field(default_factory=lambda: entries(BY_ID, np.zeros(0)))
    #: Sentences on what is not known about the earlier runs' rows.
    caveats: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Lineage":
        table = pq.read_table(path)
        return cls(table.to_pandas(), json.loads(table.schema.metadata[b"caveats"]))

    def write(self, path: Path) -> None:
        table = pa.Table.from_pandas(self.table, preserve_index=False)
        table = table.replace_schema_metadata({"caveats": json.dumps(self.caveats)})
        with replacing(path) as file:
            pq.write_table(table, file, use_dictionary=["inputs", "split", "group", "shared"])

    @classmethod
    def of(
        cls, identities: Identities, splits: np.ndarray, stats: Stats, settings: DataSettings
    ) -> "Lineage":
        """Records one run's own rows. `splits` has an entry for each row of the source."""
        preprocessor = identities.preprocessor
        caveats = []
        if settings.streaming:
            caveats.append("An earlier run read a stream, of which only the head is known.")
        if isinstance(preprocessor, TorchRows):
            inputs = ["position"] if preprocessor.is_quick_to_read() else []
        else:
            answers = (*preprocessor.answer_roles, *identities.request.metadata_roles)
            inputs = [name for name in stats["inputs"] if name not in answers]
            if settings.split.by == "time" and "time" not in inputs:
                inputs.append("time")  # The same input at another time is another observation.
            if not settings.split.duplicates_together:
                if "label" in identities.source.column_names:
                    inputs.append("label")
                inputs.append(OCCURRENCE)
        hashes = identities.ties() | {"id": identities.ids(numbers_too=not inputs)}
        content = identities.of(inputs) if inputs else None
        if content is not None:
            hashes["content"] = content
        return cls(entries(json.dumps(inputs), splits, **hashes), caveats)

    def followed_by(self, later: "Lineage") -> "Lineage":
        """Adds a later run's rows. A row that it trained on no longer counts as held out."""
        if self.table.empty:
            return Lineage(later.table, [*self.caveats, *later.caveats])
        trained = later.table.content[later.table.split == TRAIN]
        outdated = (self.table.split != TRAIN) & self.table.content.isin(trained[trained != 0])
        table = pd.concat([self.table[~outdated], later.table]).drop_duplicates()
        return Lineage(table, list(dict.fromkeys([*self.caveats, *later.caveats])))

    def find(self, identities: Identities, rows: np.ndarray) -> RowHistory:
        """Returns what the earlier runs did with the source's rows that have these numbers."""
        count = len(identities.source)
        trained = np.zeros(count, bool)
        guessed = np.zeros(count, bool)
        held_in = np.zeros(count, np.int8)
        missing = 0
        for inputs, earlier in self.table.groupby("inputs", observed=True):
            ours, theirs = _comparable(identities, inputs, earlier)
            was_trained, was_held_in = _look_up(ours, theirs, earlier.split.to_numpy())
            guessed |= (was_trained | (was_held_in != TRAIN)) & (inputs == BY_ID)
            trained |= was_trained
            held_in = np.maximum(held_in, was_held_in)
            absent = ~pd.Series(theirs).isin(ours).to_numpy()
            missing += int((absent & (earlier.split == TRAIN)).sum())
        tie_trained = np.zeros(count, bool)
        tie_held_in = np.zeros(count, np.int8)
        for name, ours in identities.ties().items():
            theirs = self.table[name].to_numpy()
            was_trained, was_held_in = _look_up(ours, theirs, self.table.split.to_numpy())
            tie_trained |= was_trained
            tie_held_in = np.maximum(tie_held_in, was_held_in)
        return RowHistory(
            trained[rows],
            held_in[rows],
            tie_trained[rows],
            tie_held_in[rows],
            guessed[rows],
            missing,
        )

    def held_out_hashes(self) -> dict[str, np.ndarray]:
        """Returns the held-out rows' hashes for each value of `inputs`. See `are_held_out`."""
        held = self.table[(self.table.split != TRAIN) & (self.table.inputs != BY_ID)]
        groups = held.groupby("inputs", observed=True)
        return {inputs: earlier.content.to_numpy() for inputs, earlier in groups}


def are_held_out(rows: pa.Table, held_out: dict[str, np.ndarray]) -> np.ndarray:
    """Returns a mask of the rows that were held out. A stream uses it for rows after its head."""
    held = np.zeros(len(rows), bool)
    for inputs, hashes in held_out.items():
        if {*json.loads(inputs)} <= {*rows.column_names}:
            held |= np.isin(hash_rows(rows, json.loads(inputs)), hashes)
    return held


def _comparable(
    identities: Identities, inputs: str, earlier: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray]:
    """Hashes our rows and the earlier ones, so that the same row has the same hash in both."""
    if inputs == BY_ID:
        return identities.ids(numbers_too=True), earlier.id.to_numpy()
    theirs = earlier.content.to_numpy()
    ours = identities.of(json.loads(inputs))
    if ours is None:
        return np.zeros(len(identities.source), np.uint64), theirs
    our_rows = pd.DataFrame({"content": ours, "id": identities.ids(numbers_too=False)})
    known = our_rows.content.isin(theirs)
    still_present = earlier.content.isin(ours)
    same_id = len(our_rows.merge(earlier[["content", "id"]].drop_duplicates()))
    if not known.any() or same_id < STABLE_IDS * known.sum():
        return ours, theirs
    # A row that was edited takes the hash that its id had before.
    gone = earlier[~still_present & (earlier.id != 0)].drop_duplicates("id")
    places = pd.Index(gone.id).get_indexer(our_rows.id)
    edited = ~known.to_numpy() & (places >= 0)
    ours[edited] = gone.content.to_numpy()[places[edited]]
    return ours, theirs


def _look_up(ours: np.ndarray, theirs: np.ndarray, splits: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns whether each of our hashes was trained on, and the split that held it out."""
    held_in = np.zeros(len(ours), np.int8)
    known = theirs != 0
    for split in range(TRAIN + 1, DROPPED):
        held_in[pd.Series(ours).isin(theirs[known & (splits == split)])] = split
    return pd.Series(ours).isin(theirs[known & (splits == TRAIN)]).to_numpy(), held_in
