"""Folders of prepared data, named after all that went into them, and whole or absent.

An entry is built under a file lock and renamed into place. So any number of jobs and ranks may ask
for it at once: one builds it, however long that takes, and the others wait. If the builder is
killed, the system frees the lock and the next one starts over.
"""

import ast
import functools
import importlib.util
import json
import os
import re
import shutil
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash
from filelock import FileLock

from ..files import writing

ENTRY_NAME = re.compile(r"[a-z]+-[0-9a-f]{32}(\.partial)?")


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


class Cache:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().absolute()

    def entry(self, kind: str, key: object, build: Callable[[Path], object]) -> Path:
        """The folder for `key`. If it is absent, `build` is first given an empty one to fill."""
        entry = self.folder / f"{kind}-{digest(key)}"
        if entry.is_dir():
            return entry
        partial = entry.with_suffix(".partial")
        with writing(self.folder), self.lock(entry):
            if not entry.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    build(partial)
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
        """Raises filelock.Timeout for an entry that a job is building."""
        with writing(self.folder), self.lock(entry, timeout=0):
            partial = entry.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            if entry.exists():
                shutil.rmtree(entry.rename(partial))  # renamed first: no half of it can be used


def file_state(paths: Iterable[str | Path]) -> str:
    """Changes whenever one of the files does, without reading them.

    A tool can keep a file's size and modification time, but the system always advances its
    ctime. Windows has no such time, so the content counts there.
    """
    state = xxhash.xxh3_128()
    for path in paths:
        try:
            status = os.stat(path)
            change = Path(path).read_bytes() if os.name == "nt" else b"%d" % status.st_ctime_ns
            state.update(b"%d %d %b" % (status.st_size, status.st_mtime_ns, change))
        except (OSError, ValueError):
            state.update(b"absent")
        state.update(os.fsencode(path))
    return state.hexdigest()


def code_state(*objects: object) -> str:
    """Changes with the source of the objects' modules, and of the user's modules they import."""
    sources: dict[str, str] = {}
    waiting = [getattr(item, "__module__", "") for item in objects]
    while waiting:
        if (name := waiting.pop()) not in sources and (file := _own_source(name)):
            sources[name] = xxhash.xxh3_64_hexdigest(source := file.read_bytes())
            package = name if file.stem == "__init__" else name.rpartition(".")[0]
            waiting += _imports(source, package)
    return digest(sources)


def _own_source(name: str) -> Path | None:
    """A module's file, unless it is a library's. Nothing is imported to find it."""
    top, *rest = name.split(".")
    folder = _own_folder(top)
    stem = folder and folder.joinpath(top, *rest)
    files = [stem.with_suffix(".py"), stem / "__init__.py"] if stem else []
    return next(filter(Path.is_file, files), None)


@functools.cache
def _libraries() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def _own_folder(top: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(top)
    except (ValueError, ImportError):
        return None
    place = spec and str(next(iter(spec.submodule_search_locations or [spec.origin or ""])))
    ours = place and (top == __name__.partition(".")[0] or not place.startswith(_libraries()))
    return Path(place).parent if place and ours else None


@functools.lru_cache(256)
def _imports(source: bytes, package: str) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return names
