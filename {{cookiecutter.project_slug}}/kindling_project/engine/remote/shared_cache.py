"""Lets one node build a cache entry, and the others fetch it, through `data.shared_cache`.

An entry is stored in pieces, each named by the hash of its content, and an index that is written
last. A piece that is lost or damaged is therefore noticed, and the entry is built again.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from ..errors import UserError
from ..files import local_path
from ..secrets import hide
from ..terminal import warn
from .bucket import Bucket, is_address, is_inside
from .lease import Lease, Store

PIECE_BYTES = 1 << 25
INDEX = "index.json"
#: The shared caches that have failed in this process. Each further try would wait again.
_unusable: set[str] = set()


class RedisHash:
    """A Store in one Redis hash, so that the server evicts an entry as a whole."""

    def __init__(self, address: str, key: str) -> None:
        import redis

        self.client = redis.Redis.from_url(address, socket_connect_timeout=5, socket_timeout=60)
        self.key = key

    def _call(self, command: str, *arguments: object) -> Any:
        import redis

        try:
            return getattr(self.client, command)(self.key, *arguments)
        except redis.RedisError as error:
            raise UserError(hide(str(error))) from error

    def names(self, folder: str) -> list[str]:
        names = [name.decode() for name in self._call("hkeys")]
        return [name for name in names if name.startswith(f"{folder}/")]

    def read(self, name: str) -> bytes | None:
        return self._call("hget", name)

    def write(self, name: str, content: bytes) -> None:
        self._call("hset", name, content)

    def create(self, name: str, content: bytes) -> bool:
        return bool(self._call("hsetnx", name, content))

    def remove(self, name: str) -> None:
        self._call("hdel", name)


def _open_store(address: str, name: str) -> Store:
    if address.startswith(("redis://", "rediss://")):
        try:
            return RedisHash(address, name)
        except ImportError as error:
            raise UserError("redis:// needs a library: pip install -e '.[redis]'") from error
        except ValueError as error:
            raise UserError(hide(f"data.shared_cache: {error}")) from error
    if not is_address(address):
        address = str(local_path("data.shared_cache", address).absolute())
    return Bucket(f"{address.rstrip('/')}/{name}")


def fetch_or_build(address: str, name: str, folder: Path, build: Callable[[Path], object]) -> None:
    """Fills an empty folder with the entry `name`. If another node is building it, this waits."""
    store = _open_store(address, name)
    lease, is_held = Lease(store), False
    with _tolerating_failure(address):
        while address not in _unusable and not is_held:
            if _fetch(store, folder):
                return
            is_held = lease.acquire()
    try:
        with _tolerating_failure(address):
            if is_held and _fetch(store, folder):  # The last holder may just have finished.
                return
        build(folder)
        if address not in _unusable:
            with _tolerating_failure(address):
                _publish(store, folder)
    finally:
        if is_held:
            lease.release()


@contextmanager
def _tolerating_failure(address: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        _unusable.add(address)
        warn(f"data.shared_cache failed, so this node prepares the data by itself. {error}")


def _publish(store: Store, folder: Path) -> None:
    index: dict[str, list[str]] = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        pieces = index[path.relative_to(folder).as_posix()] = []
        with path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                pieces.append(xxhash.xxh3_128_hexdigest(piece))
                store.write(pieces[-1], piece)
    text = json.dumps(index).encode()
    store.write(INDEX, xxhash.xxh3_128_hexdigest(text).encode() + b"\n" + text)


def _fetch(store: Store, folder: Path) -> bool:
    """Says whether the whole entry has arrived. If it has not, the folder is left empty."""
    checksum, _, text = (store.read(INDEX) or b"").partition(b"\n")
    if xxhash.xxh3_128_hexdigest(text).encode() != checksum:
        return False
    is_whole = False
    try:
        files = json.loads(text).items()
        is_whole = all(_fetch_file(store, folder, name, pieces) for name, pieces in files)
    finally:
        if not is_whole:
            shutil.rmtree(folder)
            folder.mkdir()
    return is_whole


def _fetch_file(store: Store, folder: Path, name: str, pieces: list[str]) -> bool:
    if not is_inside(name):
        return False
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("wb") as file:
        for checksum in pieces:
            piece = store.read(checksum) or b""
            if xxhash.xxh3_128_hexdigest(piece) != checksum:
                return False
            file.write(piece)
    return True
