"""The data report's findings on the splits: their sizes, classes, duplicates and overlap."""

from typing import Any

import numpy as np
import pyarrow.compute as pc
import xxhash

from ..errors import UserError, listing
from ..fingerprints import digest
from ..preprocessing.preprocessor import Preprocessor
from ..preprocessing.rows import Rows
from ..sources.cells import Cells
from .census import Census
from .faults import EXAMPLES, dropped_rows
from .splits import DROPPED, SPLITS, TEST, TRAIN, VALIDATION, Labels

#: The contents of data_report.json.
Findings = dict[str, Any]


def report(census: Census, all_splits: np.ndarray, preprocessor: Preprocessor) -> Findings:
    splits, answers = all_splits[census.usable], census.answers()
    target = census.encoder.target
    counts = np.bincount(splits, minlength=len(SPLITS))
    counts[DROPPED] += len(census.source) - len(splits)
    content = (
        census.encoded("key"),
        splits,
        census.encoded("answer") if answers is None else answers,
    )
    hashes = [xxhash.xxh3_128_hexdigest(part.tobytes()) for part in content]
    given_test = pc.any(pc.equal(census.cells("split"), "test")).as_py()
    facts: Findings = {
        "fingerprint": digest(hashes, target and target.names),
        "rows": dict(zip(SPLITS, counts.tolist(), strict=True)),
        "target": target and target.kind,
        "labels": target.names if target else preprocessor.stats.get("labels", []),
        "fold_split": census.settings.split.folds and SPLITS[VALIDATION if given_test else TEST],
        "init_from": census.inheritance,
        "dropped": dropped_rows(census.source, census.reasons),
    }
    warnings = [*census.inheritance, *preprocessor.stats["notes"]]
    if not counts[TRAIN]:
        return facts | {"warnings": warnings}

    copies, found = _check_copies(census.ids, census.copies, answers, splits)
    warnings += found
    for thing, ties in census.ties.items():
        warnings += _check_overlap(census.ids, ties, splits, f"share {thing} with")[1]
    warnings += census.warnings
    if target and target.names:
        limit = census.settings.max_dropped
        facts["balance"], found = _check_classes(target.names, census.labels, splits, limit)
        warnings += found
    train = Rows(census.examples, np.flatnonzero(all_splits == TRAIN))
    facts["details"], found = preprocessor.describe(train)
    return facts | copies | {"warnings": warnings + found}


def _check_classes(
    names: list[str], labels: Labels, splits: np.ndarray, limit: float
) -> tuple[Findings, list[str]]:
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


def _check_copies(
    ids: Cells, copies: np.ndarray, answers: np.ndarray | None, splits: np.ndarray
) -> tuple[Findings, list[str]]:
    """Duplicates, those among them whose answers differ, and those that straddle splits."""
    sizes = np.bincount(copies)
    facts: Findings = {"duplicates": int((sizes - 1).clip(0).sum()), "conflicting_labels": []}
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
    facts["overlap"], shared = _check_overlap(ids, copies, splits, "are duplicates of")
    return facts, warnings + shared


def _check_overlap(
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
