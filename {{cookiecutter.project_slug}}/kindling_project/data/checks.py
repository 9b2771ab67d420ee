"""What is wrong with the data. The worst stops the run; the rest goes into the data report."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError, listing
from .cells import Cells
from .settings import DataSettings
from .sources.custom import LEFT_OUT
from .splits import DROPPED, SPLITS, TEST, TRAIN, VALIDATION, Labels

EXAMPLES = 20


def dropped_rows(rows: pa.Table, reasons: Cells) -> list[dict[str, Any]]:
    """For each kind of reason, commonest first: how many rows have it, and a few of them."""
    table = rows.select(["row", "file"]).append_column("reason", reasons).filter(reasons.is_valid())
    kinds = pc.replace_substring_regex(table["reason"], r"(?s)^((left out: )?[^:]*).*", r"\1")
    tally = sorted(pc.value_counts(kinds).to_pylist(), key=lambda item: -item["counts"])
    return [
        {
            "reason": item["values"],
            "rows": item["counts"],
            "examples": table.filter(pc.equal(kinds, item["values"]))[:EXAMPLES].to_pylist(),
        }
        for item in tally
    ]


def check_dropped(rows: pa.Table, reasons: Cells, settings: DataSettings) -> None:
    """A few faulty rows are dropped. Many, in any split that was given, point to a mistake."""
    usable = reasons.is_null().to_numpy(False)
    faulty = pc.invert(pc.starts_with(reasons, LEFT_OUT)).fill_null(False).to_numpy(False)
    for split in pc.unique(rows["split"]).to_pylist():
        given = pc.equal(rows["split"], split).to_numpy(False)
        faults, good = int((faulty & given).sum()), int((usable & given).sum())
        if faults > max(
            2 * (good > 0 < settings.max_dropped), settings.max_dropped * (faults + good)
        ):
            lines = [
                "  {:,} like row {row} of {file}: {reason}".format(
                    kind["rows"], **kind["examples"][0]
                )
                for kind in dropped_rows(rows, pc.if_else(faulty & given, reasons, None))
            ]
            raise UserError(
                f"{faults:,} of {faults + good:,} {split} rows cannot be used:\n"
                + "\n".join(lines[:5])
                + "\nPut them right, or raise data.max_dropped to go on without them."
            )
    if not usable.any():
        raise UserError(f"No row is left: {listing(pc.unique(reasons).to_pylist(), 3)}.")


def check_classes(
    names: list[str], labels: Labels, splits: np.ndarray, limit: float
) -> tuple[dict[str, Any], list[str]]:
    """Rows per class and split, and warnings about classes that a split lacks."""
    counts = np.zeros((len(SPLITS), len(names)), int)
    np.add.at(counts, (splits[labels.rows], labels.classes), 1)
    warnings = []
    for split in (VALIDATION, TEST):
        unseen = (counts[TRAIN] == 0) & (counts[split] > 0)
        if unseen.any():
            message = (
                f"{counts[split, unseen].sum():,} {SPLITS[split]} rows have classes that training "
                f"lacks, so the model will get them wrong: {listing(np.array(names)[unseen])}."
            )
            if counts[split, unseen].sum() > max(0.5, limit) * counts[split].sum():
                trained = listing(np.array(names)[counts[TRAIN] > 0])
                raise UserError(f"{message} Training has {trained}. Label all splits alike.")
            warnings.append(message)
        absent = (counts[split] == 0) & (counts[TRAIN] > 0)
        if counts[split].any() and absent.any():
            warnings.append(
                f"No {SPLITS[split]} row has the classes {listing(np.array(names)[absent])}."
            )
    balance = {
        name: dict(zip(SPLITS[:DROPPED], column[:DROPPED].tolist(), strict=True))
        for name, column in zip(names, counts.T, strict=True)
    }
    return balance, warnings


def check_copies(
    ids: Cells, copies: np.ndarray, answers: np.ndarray | None, splits: np.ndarray
) -> tuple[dict[str, Any], list[str]]:
    """Duplicates, those among them whose answers differ, and those that straddle splits."""
    sizes = np.bincount(copies)
    facts: dict[str, Any] = {"duplicates": int((sizes - 1).clip(0).sum()), "conflicting_labels": []}
    warnings = []
    if answers is not None:
        some_answer = np.zeros(len(sizes), answers.dtype)
        some_answer[copies] = answers
        disputed = np.unique(copies[answers != some_answer[copies]])
        for copy in disputed[:EXAMPLES]:
            members = np.flatnonzero(copies == copy)[:EXAMPLES]
            facts["conflicting_labels"].append([ids[row].as_py() for row in members])
        if len(disputed):
            warnings.append(
                f"{len(disputed):,} sets of (near-)duplicates have conflicting labels, such as the "
                f"rows {listing(facts['conflicting_labels'][0], 3)}."
            )
    facts["overlap"], shared = check_overlap(ids, copies, splits, "are duplicates of")
    return facts, warnings + shared


def check_overlap(
    ids: Cells, groups: np.ndarray, splits: np.ndarray, relation: str
) -> tuple[dict[str, int], list[str]]:
    counts, warnings = {}, []
    for split in (VALIDATION, TEST):
        trained = np.zeros(groups.max() + 1, bool)
        trained[groups[splits == TRAIN]] = True
        shared = np.flatnonzero((splits == split) & trained[groups])
        counts[SPLITS[split]] = len(shared)
        if len(shared):
            warnings.append(
                f"{len(shared):,} of {(splits == split).sum():,} {SPLITS[split]} rows {relation} "
                f"training rows, which flatters the score: such as row {ids[shared[0]].as_py()}."
            )
    return counts, warnings
