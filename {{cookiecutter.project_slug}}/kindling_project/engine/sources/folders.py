"""Folders with one file per row: class folders, with or without split folders or split lists.

Only the layout names splits, never a word in the name of a file or a class alone.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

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

Entry = tuple[str, str | None, str | None]  # relative path, label, reason


def find_class_folders(finder: Finder, folder: Path, files: list[str]) -> list[Part] | None:
    """A layout. The files fill the task's file role, or are texts if they stand in subfolders."""
    request, settings = finder.request, finder.settings
    role, suffixes = next(iter(request.file_roles.items()), ("text", (".txt",)))
    items = [file for file in files if file.lower().endswith(suffixes)]
    items = items if request.file_roles else [file for file in items if "/" in file]
    if not items:
        return None
    only_files = request.file_roles and list(request.required) == [role]  # as when predicting
    if not only_files and (parts := _tables_beside(finder, folder, files, items)):
        return parts
    lists = [f for f in files if f.endswith(".txt") and Path(f).stem.lower() in SPLIT_NAMES]
    items = [file for file in items if file not in lists]
    by_split = _from_lists(folder, items, lists, settings) if lists else _from_layout(items)
    finder.note_unused(folder, files, items + lists)
    parts = []
    for split, entries in by_split.items():
        # Images are tracked when they are encoded; texts are read here.
        texts = [] if role in request.file_roles else [folder / entry[0] for entry in entries]
        state = [str(folder), digest(entries), file_state(texts)]
        read = partial(_read, folder, entries, role, request, settings)
        parts.append(Part(str(folder), read, state, split, folder))
    return parts


def _tables_beside(finder: Finder, folder: Path, files: list[str], items: list[str]) -> list[Part]:
    """Those that have the task's columns, and others of their kind that name a split."""
    fitting = {f for f in files if suffix(f) != ".txt" and finder.has_columns(folder / f)}
    kinds = set(map(suffix, fitting))
    alike = [file for file in files if suffix(file) in kinds]
    splits = name_splits([file for file in alike if file in fitting or split_named(file)])
    if splits:
        finder.notes.append(
            f"The rows are those of {listing(splits)}. Of the {len(items):,} files in "
            f"{folder}, any that it does not name are not used."
        )
        finder.note_unused(folder, files, [*splits, *items])
    return finder.tables(folder, splits)


def _from_layout(files: list[str]) -> dict[str, list[Entry]]:
    paths = [file.split("/") for file in files]
    while len({path[0] for path in paths}) == 1 and min(map(len, paths)) > 2:
        paths = [path[1:] for path in paths]  # a folder around everything
    inside = defaultdict(set)
    for path in paths:
        if len(path) > 1:
            inside[path[0]].update(path[1:-1][:1])
    # Folders that are named like splits are splits if they hold class folders.
    named = {top: split for top in inside if (split := split_named(top))}
    holders = [inside[top] for top in named if inside[top]]
    exact = all(top.lower() in SPLIT_NAMES for top in inside)
    has_splits = bool(holders) and (
        exact or (len(holders) > 1 and bool(set.intersection(*holders)))
    )
    entries = defaultdict(list)
    for file, path in zip(files, paths, strict=True):
        split = named.get(path[0]) if has_splits else "train"
        inside_split = path[1:] if has_splits else path
        label = inside_split[0] if len(inside_split) > 1 else None
        reason = None if split else "outside the split folders"
        entries[split or "train"].append((file, label, reason))
    return entries


def _from_lists(
    folder: Path, files: list[str], lists: list[str], settings: ReadingSettings
) -> dict[str, list[Entry]]:
    """A line is a path, or its end, with or without a suffix. A label may follow it."""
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
            path, label = line.removeprefix("./").removeprefix(f"{folder}/"), None
            if path not in endings and len(words := path.replace(",", " ").rsplit(None, 1)) == 2:
                path, label = path[: len(words[0])], words[1]
            matches = [path] if path in endings.get(path, ()) else endings.get(path, [])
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

    def record(file: str, label: str | None, reason: str | None) -> dict[str, Any]:
        cell = None if reason else content(file)
        return {ROW: file, REASON: reason, names[role]: cell, names.get("label", "label"): label}

    return from_records((record(*entry) for entry in entries), request.batch_rows)
