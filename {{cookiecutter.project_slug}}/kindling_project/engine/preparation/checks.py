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
from .faults import EXAMPLES, dropped_rows
from .splits import DROPPED, SPLITS, TEST, TRAIN, VALIDATION, Labels
from .splitter import Splitter

#: The contents of data_report.json.
Findings = dict[str, Any]


def report(splitter: Splitter, all_splits: np.ndarray, preprocessor: Preprocessor) -> Findings:
    """Returns the findings. `all_splits` has an entry for every example, usable or not."""
    splits = all_splits[splitter.usable]
    answers = splitter.answers()
    target = splitter.encoder.target
    counts = np.bincount(splits, minlength=len(SPLITS))
    counts[DROPPED] += len(splitter.source) - len(splits)
    content = (
        splitter.encoded("key"),
        splits,
        splitter.encoded("answer") if answers is None else answers,
    )
    hashes = [xxhash.xxh3_128_hexdigest(part.tobytes()) for part in content]
    given_test = pc.any(pc.equal(splitter.cells("split"), "test")).as_py()
    facts: Findings = {
        "fingerprint": digest(hashes, target and target.names),
        "rows": dict(zip(SPLITS, counts.tolist(), strict=True)),
        "target": target and target.kind,
        "labels": target.names if target else preprocessor.stats.get("labels", []),
        "fold_split": splitter.settings.split.folds and SPLITS[VALIDATION if given_test else TEST],
        "init_from": splitter.inheritance,
        "dropped": dropped_rows(splitter.source, splitter.reasons),
    }
    warnings = [*splitter.inheritance, *preprocessor.stats["notes"]]
    if not counts[TRAIN]:
        return facts | {"warnings": warnings}

    copy_facts, copy_warnings = _check_copies(splitter.ids, splitter.copies, answers, splits)
    warnings += copy_warnings
    for shared_thing, ties in splitter.ties.items():
        warnings += _check_overlap(splitter.ids, ties, splits, f"share {shared_thing} with")[1]
    warnings += splitter.warnings
    if target and target.names:
        limit = splitter.settings.max_dropped
        balance, class_warnings = _check_classes(target.names, splitter.labels, splits, limit)
        facts["balance"] = balance
        warnings += class_warnings
    train = Rows(splitter.examples, np.flatnonzero(all_splits == TRAIN))
    facts["details"], task_warnings = preprocessor.describe(train)
    return facts | copy_facts | {"warnings": warnings + task_warnings}


def _check_classes(
    names: list[str], labels: Labels, splits: np.ndarray, limit: float
) -> tuple[Findings, list[str]]:
    """Counts the rows of each class in each split, and warns about classes that a split lacks."""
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
    """Finds the duplicates, those whose answers differ, and those that straddle splits."""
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
    """Counts the validation and test rows whose number in `groups` a training row has too."""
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
