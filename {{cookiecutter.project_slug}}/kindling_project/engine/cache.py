"""Caches prepared data in folders, each named after a hash of all that went into it.

An entry is built under a file lock and renamed into place, so it is either complete or absent. Many
jobs and ranks may ask for it at once: one builds it, however long that takes, and the others wait.
If the builder is killed, the system frees the lock and the next one starts over.

Clusters purge old files and leave their folders, so an entry lists its files in a manifest. An
entry that no longer matches its manifest is built again.
"""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from .files import local_path, read_json, write_json, writing
from .fingerprints import digest
from .remote.shared_cache import fetch_or_build

ENTRY_NAME = re.compile(r"[a-z]+-[0-9a-f]{32}(\.partial)?")
MANIFEST = ".manifest.json"


class Cache:
    def __init__(self, folder: str | Path, shared: str | None = None) -> None:
        self.folder = local_path("data.cache_dir", folder).absolute()
        #: This is `data.shared_cache`, through which nodes pass entries to each other.
        self.shared = shared

    def entry(self, kind: str, key: object, build: Callable[[Path], object]) -> Path:
        """Returns the folder for `key`. If it is absent, `build` first fills an empty one."""
        entry = self.folder / f"{kind}-{digest(key)}"
        if _is_whole(entry):
            return entry
        partial = entry.with_suffix(".partial")
        with writing(self.folder), self.lock(entry):
            if not _is_whole(entry):
                _discard(entry)
                partial.mkdir()
                try:
                    if self.shared:
                        fetch_or_build(self.shared, entry.name, partial, build)
                    else:
                        build(partial)
                    write_json(partial / MANIFEST, _file_sizes(partial))
                    partial.rename(entry)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        return entry

    def lock(self, entry: Path, timeout: float = -1) -> FileLock:
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(entry.with_suffix(".lock"), timeout=timeout)

    def entries(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*") if ENTRY_NAME.fullmatch(path.name))

    def remove(self, entry: Path) -> None:
        """Deletes an entry. Raises filelock.Timeout if a job is building it."""
        with writing(self.folder), self.lock(entry, timeout=0):
            _discard(entry)


def _discard(entry: Path) -> None:
    partial = entry.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    if entry.exists():
        # It is renamed first, so that no job can use a half-deleted entry.
        shutil.rmtree(entry.rename(partial))


def _file_sizes(folder: Path) -> list[tuple[str, int]]:
    """Lists each file's relative path and size. Names are quoted, as they may be invalid text."""
    sizes = []
    for parent, _, names in os.walk(folder):
        for name in names:
            path = os.path.join(parent, name)
            relative = path[len(str(folder)) + 1 :]
            if relative != MANIFEST:
                sizes.append((quote(os.fsencode(relative)), os.lstat(path).st_size))
    return sizes


def _is_whole(entry: Path) -> bool:
    try:
        listed = read_json(entry / MANIFEST)
        return set(map(tuple, listed)) <= set(_file_sizes(entry))
    except (OSError, ValueError):
        return False
