"""Decides which split a source's own name for one stands for, by `data.splits` or by its words."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ..errors import listing, setting
from .base import split_named

#: A file with one of these words in its name is held out, but it is not known as which split.
HELD_OUT = re.compile(r"(?<![a-z])(hold_?out|held_?out|eval|evaluation)(?![a-z])")
#: The Hub stores a split as files such as train_sft-00000-of-00003.parquet.
HUB_SHARD = re.compile(r"([^/]+)-\d{5}-of-\d{5}[^/]*$")

#: `data.splits`, which has a name, a pattern or a list of those for each split.
Chosen = Mapping[str, Any]


def split_of(name: str, chosen: Chosen) -> str | None:
    """Returns the split that a name stands for. The held-out splits' patterns are tried first."""
    for split in ("test", "validation", "train"):
        patterns = chosen.get(split)
        for pattern in patterns if isinstance(patterns, list) else [patterns]:
            if pattern is not None and fnmatchcase(name.casefold(), str(pattern).casefold()):
                return split
    by_words = split_named(name)
    return by_words if chosen.get(by_words or "") is None else None


def split_of_file(path: str, chosen: Chosen) -> str | None:
    """Returns the split of a file, by its name without the suffix or by one of its folders."""
    *folders, name = path.split("/")
    shard = HUB_SHARD.match(name)
    steps = [*folders, shard[1] if shard else name.partition(".")[0], name]
    if all(patterns is None for patterns in chosen.values()):
        return split_named(path)
    splits = {split_of(step, chosen) for step in steps}
    return next((split for split in ("test", "validation", "train") if split in splits), None)


def pooling_doubts(names: Iterable[str], chosen: Chosen, place: str) -> list[str]:
    """Asks which of a data set's splits is meant, if several are named like the same one."""
    pooled = defaultdict(list)
    for name in dict.fromkeys(names):
        if (split := split_of(name, chosen)) and chosen.get(split) is None:
            pooled[split].append(name)
    return [
        f"{place} has the splits {listing(group)}. Choose one or several for {split}, as in "
        f"data.splits.{split}={group[0]}."
        for split, group in pooled.items()
        if len(group) > 1
    ]


def file_doubts(splits: Mapping[str, str | None], chosen: Chosen, place: str) -> list[str]:
    """Takes the files that are read, each with the split that its path names, if any."""
    shards = [match[1] for file in splits if (match := HUB_SHARD.search(file))]
    doubts = pooling_doubts(shards, chosen, place)
    held_out = [f for f, split in splits.items() if not split and HELD_OUT.search(f.lower())]
    if held_out and len(held_out) < len(splits):
        doubts.append(unknown_words(held_out, place))
    return doubts


def unknown_words(words: list[str], place: str) -> str:
    return (
        f"It is not known which split {listing(words)} in {place} stands for. Say so under "
        f"data.splits, as in {setting('data.splits.test', words[0])}. It has the keys train, "
        "validation and test, and each takes a name or a list of them."
    )
