"""A folder in object storage, through fsspec.

The libraries behind fsspec page through long listings, repeat failed requests a few times, and cut
a large upload into parts. An object appears only when its last part has arrived.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from ..secrets import hide

#: The schemes of addresses. The project has an extra of each name, with that service's library.
SCHEMES = ("s3", "gs", "az")


def is_address(value: object) -> bool:
    return isinstance(value, str) and value.startswith(tuple(f"{name}://" for name in SCHEMES))


def is_inside(name: str) -> bool:
    """Says whether a file's relative name stays within a folder. An object can have any name."""
    return all(step not in ("", ".", "..") for step in re.split(r"[/\\]", name))


class Listed(NamedTuple):
    size: int
    #: It changes whenever the object is replaced.
    version: str


class Bucket:
    """Every method raises a UserError if the service fails. Names are relative to `address`."""

    def __init__(self, address: str) -> None:
        self.address = address.rstrip("/")

    @classmethod
    def holding(cls, address: str) -> tuple["Bucket", str]:
        """Returns the folder of an object's address, and the object's name."""
        folder, _, name = address.rstrip("/").rpartition("/")
        return cls(folder), name

    @contextmanager
    def _connected(self, name: str = "") -> Iterator[tuple[Any, str]]:
        """Yields the file system and a name's path. fsspec keeps one client for each process."""
        import fsspec

        try:
            files, root = fsspec.url_to_fs(self.address, use_listings_cache=False)
            yield files, f"{root}/{name}".rstrip("/")
        except ImportError as error:
            extra = self.address.partition(":")[0]
            raise UserError(f"{extra}:// needs a library: pip install -e '.[{extra}]'") from error
        except Exception as error:  # The clients' errors have no common base class.
            raise UserError(
                hide(f"Cannot use {self.address}/{name} ({type(error).__name__}: {error}). ")
                + "Check the address, the credentials and the connection."
            ) from error

    def listing(self, pattern: str | None = None) -> dict[str, Listed]:
        """Returns the files at any depth, or those that match a glob pattern."""
        with self._connected() as (files, root):
            if pattern:
                found = files.glob(f"{root}/{pattern}", detail=True)
            else:
                found = files.find(root, detail=True)
        named = {
            path.removeprefix(f"{root}/"): info for path, info in found.items() if path != root
        }
        return {
            name: _listed(info)
            for name, info in sorted(named.items())
            if info["type"] == "file" and is_inside(name)
        }

    def look_up(self, name: str) -> Listed | None:
        with self._connected(name) as (files, path), suppress(FileNotFoundError):
            info = files.info(path)
            return _listed(info) if info["type"] == "file" else None
        return None

    def download(self, names: Iterable[str], folder: Path) -> None:
        """Fetches many files at once, into the same relative paths under `folder`."""
        names = list(names)
        if not names:
            return
        with self._connected() as (files, root):
            for parent in {(folder / name).parent for name in names}:
                parent.mkdir(parents=True, exist_ok=True)
            # With two lists, fsspec takes no name for a pattern.
            files.get([f"{root}/{name}" for name in names], [str(folder / name) for name in names])

    def upload(self, file: Path, name: str) -> None:
        with self._connected(name) as (files, path):
            _make_parent(files, path)
            files.put_file(str(file), path)

    def names(self, folder: str) -> list[str]:
        return [f"{folder}/{name}" for name in Bucket(f"{self.address}/{folder}").listing()]

    def read(self, name: str) -> bytes | None:
        with self._connected(name) as (files, path), suppress(FileNotFoundError):
            return files.cat_file(path)
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._connected(name) as (files, path):
            _make_parent(files, path)
            files.pipe_file(path, content)

    def create(self, name: str, content: bytes) -> bool:
        """Writes an object unless it exists, and says whether it did. The service decides that."""
        try:
            with self._connected(name) as (files, path):
                _make_parent(files, path)
                files.pipe_file(path, content, mode="create")
        except UserError:  # The libraries differ in the error that says "it exists".
            if self.read(name) is None:
                raise
            return False
        return True

    def remove(self, name: str) -> None:
        with self._connected(name) as (files, path), suppress(FileNotFoundError):
            files.rm_file(path)


def _make_parent(files: Any, path: str) -> None:
    """A disk needs the folder. For a service, `makedirs` would create a mistyped bucket."""
    if getattr(files, "local_file", False):
        files.makedirs(path.rpartition("/")[0], exist_ok=True)


def _listed(info: dict[str, Any]) -> Listed:
    version = next(filter(None, map(info.get, ("ETag", "etag", "mtime"))), "")
    return Listed(info["size"], str(version).strip('"'))
