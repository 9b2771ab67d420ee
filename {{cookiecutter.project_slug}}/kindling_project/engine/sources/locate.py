"""From `data.path` and its siblings to the Parts of each split."""

import glob
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import UserError, nearest
from ..settings import DataSettings
from . import archives
from .arrow import load_from_hub
from .base import Part, Request, split_named
from .files import Finder, suffix


def find_parts(
    settings: DataSettings, request: Request, dataset: Any = None
) -> tuple[list[Part], list[str]]:
    """The parts, and notes for the report. A `dataset` takes the place of `data.path`."""
    finder = Finder(settings, request)
    if dataset is None:
        parts = _listed(finder, "path", settings.path)
    else:
        parts = finder.dataset(dataset, "data.dataset")
    for split in ("validation", "test"):
        if (paths := getattr(settings, f"{split}_path")) is not None:
            given = _listed(finder, f"{split}_path", paths)
            given = [part for part in given if part.split == split] or given
            states = [part.state for part in given]
            parts = [part for part in parts if part.split != split and part.state not in states]
            parts += [replace(part, split=split) for part in given]
    parts.sort(key=lambda part: ("train", "validation", "test").index(part.split))
    return list(map(finder.with_file_folder, parts)), finder.notes


def _listed(finder: Finder, key: str, paths: Any) -> list[Part]:
    found: list[tuple[Part, str | None]] = []
    for source in paths if isinstance(paths, list) else [paths]:
        source = source if isinstance(source, dict) else {"path": source}
        if not source.get("path") or source.keys() - {"path", "map"}:
            raise UserError(f"data.{key} takes a path, or a list of paths or of {{path, map}}.")
        text = str(source["path"])
        named = split_named(Path(text).name)
        found += [(replace(part, map=source.get("map")), named) for part in at_path(finder, text)]
    # As in a folder, the names give the splits if one of them is the training split's.
    by_name = any(named == "train" for _, named in found)
    return [
        replace(part, split=named) if by_name and named and part.split == "train" else part
        for part, named in found
    ]


def at_path(finder: Finder, text: str) -> list[Part]:
    """A file, a folder, a pattern, or the name of a Hub data set."""
    path = Path(text).expanduser().absolute()
    if path.is_file():
        return finder.file(path)
    if path.is_dir():
        return finder.folder(path)
    # The part that exists is taken literally, so brackets in it are no pattern.
    root = next(parent for parent in path.parents if parent.is_dir())
    matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    if files := sorted(Path(name).as_posix() for name in matches if (root / name).is_file()):
        return finder.folder(root, files)
    close = nearest(path.relative_to(root).parts[0], os.listdir(root))
    absent = f"{text} does not exist." + (f" Did you mean {root / close}?" if close else "")
    like_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text) and root == Path.cwd()
    if like_hub and suffix(text) not in (*finder.readers, *archives.SUFFIXES):
        return finder.dataset(load_from_hub(text, finder.settings, absent), text)
    raise UserError(absent if close else f"{absent} Check the path.")
