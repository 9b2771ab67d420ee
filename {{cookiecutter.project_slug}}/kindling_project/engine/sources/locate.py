"""Finds the Parts of each split from `data.path`, `data.validation_path` and `data.test_path`."""

import glob
import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import UserError, nearest
from ..remote.bucket import is_address
from ..settings import DataSettings
from . import archives
from .arrow import load_from_hub
from .base import Part, Request
from .buckets import bucket_parts, download_folder
from .files import Finder, suffix
from .split_names import split_of_file


def find_parts(
    settings: DataSettings, request: Request, dataset: object = None
) -> tuple[list[Part], list[str], list[str]]:
    """Returns the parts, notes for the report, and the doubts that a new run must resolve.

    A `dataset` takes the place of `data.path`.
    """
    finder = Finder(settings, request)
    if settings.files_in and is_address(settings.files_in):
        finder.files_in = download_folder(finder, settings.files_in)
    if dataset is None:
        parts = _from_setting(finder, "path", settings.path)
    else:
        parts = finder.dataset(dataset, "data.dataset")
    for split in ("validation", "test"):
        paths = getattr(settings, f"{split}_path")
        if paths is None:
            continue
        # If the path has a split of this name, only that split is used. Otherwise all of it is.
        candidates = _from_setting(finder, f"{split}_path", paths)
        chosen = [part for part in candidates if part.split == split] or candidates
        states = [part.state for part in chosen]
        parts = [part for part in parts if part.split != split and part.state not in states]
        parts += [replace(part, split=split) for part in chosen]
    parts.sort(key=lambda part: ("train", "validation", "test").index(part.split))
    return list(map(finder.with_file_folder, parts)), finder.notes, finder.doubts


def _from_setting(finder: Finder, key: str, paths: Any) -> list[Part]:
    """Returns the parts at `paths`, which is the value of the setting `data.<key>`."""
    named_parts: list[tuple[Part, str | None]] = []
    for number, entry in enumerate(paths if isinstance(paths, list) else [paths]):
        source = entry if isinstance(entry, dict) else {"path": entry}
        if not source.get("path") or source.keys() - {"path", "map", "weight"}:
            raise UserError(
                f"data.{key} takes a path, or a list of paths or of {{path, map, weight}}."
            )
        weight = source.get("weight")
        if weight is not None and not finder.request.predicting:
            if not finder.settings.streaming or key != "path":
                raise UserError("Only a stream's training sources have weights. Leave them out.")
            if not isinstance(weight, int | float) or not 0 < weight < math.inf:
                raise UserError(f"data.path: the weight {weight!r} is not a number above 0.")
        text = str(source["path"])
        split = split_of_file(Path(text).name, finder.settings.splits)
        for part in at_path(finder, text):
            own = replace(part, map=source.get("map"), weight=weight, source=number)
            named_parts.append((own, split))
    # As in a folder, the names decide the splits only if one of them names the training split.
    by_name = any(split == "train" for _, split in named_parts)
    return [
        replace(part, split=split) if by_name and split and part.split == "train" else part
        for part, split in named_parts
    ]


def at_path(finder: Finder, text: str) -> list[Part]:
    """Returns the parts of a file, a folder, a glob pattern or a Hub data set."""
    if is_address(text):
        return bucket_parts(finder, text)
    path = Path(text).expanduser().absolute()
    if path.is_file():
        return finder.file(path)
    if path.is_dir():
        return finder.folder(path)
    # The folders that exist are taken literally, so brackets in their names are not a pattern.
    root = next(parent for parent in path.parents if parent.is_dir())
    matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    files = sorted(Path(name).as_posix() for name in matches if (root / name).is_file())
    if files:
        return finder.folder(root, files)
    close = nearest(path.relative_to(root).parts[0], os.listdir(root))
    absent = f"{text} does not exist." + (f" Did you mean {root / close}?" if close else "")
    like_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text) and root == Path.cwd()
    if like_hub and suffix(text) not in (*finder.readers, *archives.SUFFIXES):
        return finder.dataset(load_from_hub(text, finder.settings, absent), text)
    raise UserError(absent if close else f"{absent} Check the path.")
