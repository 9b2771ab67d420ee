"""Reads folders with one file per row: class folders, with optional split folders or lists.

Splits come only from the layout. A word such as "test" in the name of a file or a class is not
enough to make a split.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from ..errors import listing
from ..fingerprints import digest, file_state
from ..settings import ReadingSettings
from .base import (
    LEFT_OUT,
    MAX_CELL_CHARACTERS,
    REASON,
    ROW,
    SPLIT_NAMES,
    Part,
    Request,
    split_named,
)
from .decoding import read_text
from .files import Finder, name_splits, suffix
from .records import from_records
from .split_names import Chosen, split_of

#: A file's relative path, its label, and the reason why it cannot be used.
Entry = tuple[str, str | None, str | None]


def find_class_folders(finder: Finder, folder: Path, files: list[str]) -> list[Part] | None:
    """Finds the parts in class folders. This function is a Layout.

    The files fill the task's file role. If the task has none, each .txt file in a subfolder is a
    text.
    """
    request, settings = finder.request, finder.settings
    role, suffixes = next(iter(request.file_roles.items()), ("text", (".txt",)))
    items = [file for file in files if file.lower().endswith(suffixes)]
    if not request.file_roles:
        items = [file for file in items if "/" in file]
    if not items:
        return None
    # When predicting, for example, only the files are needed, and a table of labels is not.
    needs_only_files = request.file_roles and list(request.required) == [role]
    if not needs_only_files and (parts := _tables_beside(finder, folder, files, items)):
        return parts
    lists = [f for f in files if f.endswith(".txt") and Path(f).stem.lower() in SPLIT_NAMES]
    items = [file for file in items if file not in lists]
    by_split = (
        _from_lists(folder, items, lists, settings)
        if lists
        else _from_layout(items, settings.splits)
    )
    finder.note_unused(folder, files, items + lists)
    parts = []
    for split, entries in by_split.items():
        # Texts are read here, so the state must cover them. Images are tracked when encoded.
        texts = [] if role in request.file_roles else [folder / entry[0] for entry in entries]
        state = [str(folder), digest(entries), file_state(texts)]
        read = partial(_read, folder, entries, role, request, settings)
        parts.append(Part(str(folder), read, state, split, folder))
    return parts


def _tables_beside(finder: Finder, folder: Path, files: list[str], items: list[str]) -> list[Part]:
    """Returns the parts of any tables that lie beside the files.

    A table counts if it has the task's columns, or if it has the same suffix as such a table and
    its path names a split.
    """
    fitting = {f for f in files if suffix(f) != ".txt" and finder.has_columns(folder / f)}
    kinds = set(map(suffix, fitting))
    alike = [file for file in files if suffix(file) in kinds]
    splits = name_splits(
        [file for file in alike if file in fitting or split_named(file)], finder.settings.splits
    )
    if splits:
        finder.notes.append(
            f"The rows come from {listing(splits)}. Of the {len(items):,} files in "
            f"{folder}, any that no row names are not used."
        )
        finder.note_unused(folder, files, [*splits, *items])
    return finder.tables(folder, splits)


def _from_layout(files: list[str], chosen: Chosen) -> dict[str, list[Entry]]:
    """Takes each file's split and label from the folders that it is in."""
    paths = [file.split("/") for file in files]
    while len({path[0] for path in paths}) == 1 and min(map(len, paths)) > 2:
        paths = [path[1:] for path in paths]  # This skips a folder that wraps everything.
    # Kaggle's archives often unpack to seg_train/seg_train/CLASS.
    single = {path[0] for path in paths if len(path) < 3 or path[0] != path[1]}
    paths = [path if path[0] in single else path[1:] for path in paths]
    subfolders: dict[str, set[str]] = {}
    for path in paths:
        if len(path) > 1:
            subfolders.setdefault(path[0], set())
        if len(path) > 2:
            subfolders[path[0]].add(path[1])

    # Folders that are named like splits are splits only if they hold class folders. Unless all top
    # folders have exactly a split's name, those that hold classes must also have one in common.
    splits = {top: split_of(top, chosen) for top in subfolders}
    classes = [subfolders[top] for top in subfolders if splits[top] and subfolders[top]]
    if all(top.lower() in SPLIT_NAMES for top in subfolders) or any(chosen.values()):
        has_splits = bool(classes)
    else:
        has_splits = len(classes) > 1 and bool(set.intersection(*classes))

    entries = defaultdict(list)
    for file, path in zip(files, paths, strict=True):
        split = splits.get(path[0]) if has_splits else "train"
        inside_split = path[1:] if has_splits else path
        label = inside_split[0] if len(inside_split) > 1 else None
        reason = None if split else "outside the split folders"
        if not split and len(path) > 1 and not subfolders[path[0]]:
            reason = f"{LEFT_OUT}: in a folder with no split and no classes"
        entries[split or "train"].append((file, label, reason))
    return entries


def _from_lists(
    folder: Path, files: list[str], lists: list[str], settings: ReadingSettings
) -> dict[str, list[Entry]]:
    """Takes each file's split from lists such as train.txt.

    Each line is a file's path or the end of that path, with or without its suffix. A label may
    follow.
    """
    endings: dict[str, list[str]] = defaultdict(list)
    for file in files:
        steps = file.split("/")
        for ending in ("/".join(steps[start:]) for start in range(len(steps))):
            endings[ending].append(file)
            endings[ending.rpartition(".")[0]].append(file)
    entries: dict[str, list[Entry]] = defaultdict(list)
    for name in lists:
        lines = read_text(folder / name, settings.encoding).replace("\\", "/").splitlines()
        for line in filter(None, map(str.strip, lines)):
            path = line.removeprefix("./").removeprefix(f"{folder}/")
            label = None
            if path not in endings:
                words = path.replace(",", " ").rsplit(None, 1)
                if len(words) == 2:
                    path = path[: len(words[0])]
                    label = words[1]
            matches = endings.get(path, [])
            if path in matches:  # A whole path wins over longer paths that end in it.
                matches = [path]
            file = matches[0] if len(matches) == 1 else path
            reason = None if len(matches) == 1 else f"matches no single file: listed in {name}"
            split = SPLIT_NAMES[Path(name).stem.lower()]
            entries[split].append((file, label or Path(file).parent.name, reason))
    listed = {entry[0] for group in entries.values() for entry in group}
    unlisted = f"{LEFT_OUT}: in no split list" if "train" in entries else None
    entries["train"] += [(f, Path(f).parent.name, unlisted) for f in files if f not in listed]
    return entries


def _read(
    folder: Path, entries: list[Entry], role: str, request: Request, settings: ReadingSettings
) -> Iterator[pa.Table]:
    names = request.columns

    def content(file: str) -> str:
        if role in request.file_roles:
            return file
        return read_text(folder / file, settings.encoding, MAX_CELL_CHARACTERS + 1)

    def record(file: str, label: str | None, reason: str | None) -> dict[str, str | None]:
        cell = None if reason else content(file)
        return {ROW: file, REASON: reason, names[role]: cell, names.get("label", "label"): label}

    return from_records((record(*entry) for entry in entries), request.batch_rows)
