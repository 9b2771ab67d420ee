"""Stops a new run whose data was plainly not read as its makers meant it."""

import re

import numpy as np

from ..errors import UserError, listing
from ..preprocessing.targets import Target
from ..sources.base import SPLIT_NAMES, split_named
from .prepare import Prepared
from .splits import TRAIN
from .splitter import class_labels

#: The checks look at this many of the first training rows.
SAMPLE_ROWS = 2000
#: Matches what is left of a list or a record that was read as plain text.
LEFTOVER = re.compile(r"""^[\[{(]\s*['"]|['"]\s*[\]})],?$|^(['"]).+\1,?$|^\[[\d., ]+\]$|\x1f""")


def check_reading(prepared: Prepared) -> None:
    target, preprocessor = prepared.encoder.target, prepared.encoder.preprocessor
    finding = _misread_labels(prepared, target) if target and target.names else None
    finding = finding or preprocessor.find_misreading(*prepared.first_rows(SAMPLE_ROWS))
    if finding:
        raise UserError(f"{finding} If the data is right as it is, set data.sanity_checks=false.")


def _misread_labels(prepared: Prepared, target: Target) -> str | None:
    names = target.names
    # Beside train_images, test_images is named like a split. Beside train, test_tube is not.
    rests = [_without_split_word(name) for name in names if split_named(name) == "train"]
    like_splits = [n for n in names if split_named(n) and _without_split_word(n) in rests]
    if len(set(map(split_named, like_splits))) > 1 and 2 * len(like_splits) > len(names):
        return (
            f"The classes {listing(like_splits)} are named like splits. Check data.columns.label. "
            "If they are folders, give those that hold the classes as data.path and "
            "data.test_path, or take the label from each file's name with data.name_pattern."
        )
    leftovers = [name for name in names if LEFTOVER.search(name)]
    if 3 * len(leftovers) >= len(names):
        return (
            f"Classes such as {leftovers[0]!r} hold brackets or quotes, so a list or a record was "
            "probably read as text. Set data.target=multi_label for lists, or a dotted "
            "data.columns.label for records."
        )
    if target.kind != "multi_label":
        return None
    in_training = prepared.splits == TRAIN
    counts = np.bincount(class_labels(prepared.examples).within(in_training).classes, minlength=1)
    if counts.max() == in_training.sum() >= 10:
        return (
            f"Every row has the label {names[counts.argmax()]!r}, so the labels were probably "
            "split wrongly. Check data.label_separator and data.target."
        )
    return None


def _without_split_word(name: str) -> list[str]:
    return [word for word in re.findall("[a-z]+", name.lower()) if word not in SPLIT_NAMES]
