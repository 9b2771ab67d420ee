"""A local copy of a folder in object storage, which remembers the version of each file."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypedDict

from filelock import FileLock

from ..files import read_json, write_text, writing
from ..fingerprints import digest
from .bucket import Bucket, Listed

#: The copies lie under this folder, which is relative to the current one.
ROOT = Path(".cache/remote")
#: Says whether a file is needed, given its relative name.
Wanted = Callable[[str], bool]


class Synced(TypedDict):
    """A file as it was when both sides last had the same."""

    local: list[int]
    remote: str | None


def local_state(file: Path) -> list[int]:
    with suppress(FileNotFoundError):
        status = file.stat()
        return [status.st_size, status.st_mtime_ns]
    return []


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


class Mirror:
    """`purpose` keeps a training job's copy apart from the one that other commands read."""

    def __init__(self, address: str, purpose: str) -> None:
        self.bucket = Bucket(address)
        name = re.sub(r"[^\w.=,+-]", "_", self.bucket.address.rpartition("/")[2])[:80].lstrip(".")
        self._home = (ROOT / f"{purpose}-{digest(self.bucket.address)[:16]}").absolute()
        self.folder = self._home / (name or "files")
        self.synced: dict[str, Synced] = {}
        #: The holder of the lease under which this copy was last written.
        self.holder = ""
        self._load()

    def _load(self) -> None:
        with suppress(OSError, ValueError):
            self.holder, self.synced = read_json(self._home / ".synced.json")

    def save(self) -> None:
        write_text(self._home / ".synced.json", json.dumps([self.holder, self.synced]))

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """Returns a temporary folder on the copy's own disk."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(".partial", ".", self._home)

    def leftovers(self) -> list[Path]:
        """Returns the `scratch` folders of jobs that were killed."""
        return list(self._home.glob(".*.partial"))

    def local_names(self) -> list[str]:
        files = filter(Path.is_file, self.folder.rglob("*"))
        names = (file.relative_to(self.folder).as_posix() for file in files)
        return sorted(name for name in names if not is_hidden(name))

    def is_changed(self, name: str) -> bool:
        """Says whether the local file differs from what was last fetched or uploaded."""
        synced = self.synced.get(name)
        return not synced or synced["local"] != local_state(self.folder / name)

    def fetch(self, wanted: Wanted = lambda _: True) -> None:
        """Makes the wanted files equal to the bucket's, and removes those that it no longer has."""
        with writing(self.folder), FileLock(self._home / ".lock"):
            self._load()
            listing = {k: v for k, v in self.bucket.listing().items() if not is_hidden(k)}
            for name in {*self.local_names(), *self.synced}:
                is_current = name in listing and name in self.synced and not self.is_changed(name)
                if not is_current or self.synced[name]["remote"] != listing[name].version:
                    self.synced.pop(name, None)
                    if name not in listing or not wanted(name):
                        (self.folder / name).unlink(missing_ok=True)
            self._download({name: listed for name, listed in listing.items() if wanted(name)})

    def add_missing(self, wanted: Wanted) -> None:
        """Fetches wanted files that the copy has never had, and leaves all others as they are."""
        self._download({k: v for k, v in self.bucket.listing().items() if wanted(k)})

    def _download(self, listing: dict[str, Listed]) -> None:
        missing = [name for name in listing if name not in self.synced]
        with writing(self.folder), self.scratch() as scratch:
            self.bucket.download(missing, Path(scratch))
            for name in missing:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                file = Path(scratch, name).replace(self.folder / name)
                self.synced[name] = {"local": local_state(file), "remote": listing[name].version}
        self.save()

    def upload(self, name: str, file: Path | None = None) -> None:
        """Uploads a file of the copy. `file` is a snapshot of it, with its modification time."""
        file = file or self.folder / name
        state = local_state(file)
        self.bucket.upload(file, name)
        listed = self.bucket.look_up(name)
        self.synced[name] = {"local": state, "remote": listed.version if listed else None}
        self.save()

    @contextmanager
    def uploading_changes(self) -> Iterator[Path]:
        """Yields the folder, and afterwards uploads the files that were written in it."""
        before = {name: local_state(self.folder / name) for name in self.local_names()}
        yield self.folder
        for name in self.local_names():
            if before.get(name) != local_state(self.folder / name):
                self.upload(name)
