"""Hashes that change when a value, a file or some code does. They name the cache's entries."""

import ast
import functools
import importlib.util
import json
import os
import re
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash

IN_CACHE = re.compile(r"/(downloaded|unpacked)-[0-9a-f]{32}/.*", re.DOTALL)


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def file_state(paths: Iterable[str | Path]) -> str:
    """Returns a hash that changes whenever one of the files does, without reading them.

    A tool can keep a file's size and modification time, but the system always advances its
    ctime. Windows has no such time, so the content counts there.

    A file that was downloaded or unpacked into the cache has the same state on every node, since
    the name of its cache entry stands for its content.
    """
    state = xxhash.xxh3_128()
    for path in paths:
        if (cached := IN_CACHE.search(os.fspath(path))) and os.path.exists(path):
            state.update(os.fsencode(cached[0]))
            continue
        try:
            status = os.stat(path)
            change = Path(path).read_bytes() if os.name == "nt" else b"%d" % status.st_ctime_ns
            state.update(b"%d %d %b" % (status.st_size, status.st_mtime_ns, change))
        except (OSError, ValueError):
            state.update(b"absent")
        state.update(os.fsencode(path))
    return state.hexdigest()


def section_state(value: object) -> object:
    """Returns a config section's values, with the state of the files and code that they name."""
    if isinstance(value, dict):
        code = _module_state([str(value.get("_target_", "")).rpartition(".")[0]])
        return [code, {str(key): section_state(item) for key, item in value.items()}]
    if isinstance(value, list):
        return [section_state(item) for item in value]
    if isinstance(value, str) and os.path.isfile(path := os.path.expanduser(value)):
        return file_state([path])
    return value


def code_state(*objects: object) -> str:
    """Hashes the source of the objects' modules, and of the user's modules they import."""
    return _module_state([getattr(item, "__module__", "") for item in objects])


def _module_state(waiting: list[str]) -> str:
    sources: dict[str, str] = {}
    while waiting:
        name = waiting.pop()
        if f"{name}.".startswith(f"{__package__}."):
            sources[__package__] = _engine_state()
        elif name not in sources and (file := _own_source(name)):
            source = file.read_bytes()
            sources[name] = xxhash.xxh3_64_hexdigest(source)
            package = name if file.stem == "__init__" else name.rpartition(".")[0]
            waiting += _imports(source, package)
    return digest(sources)


@functools.cache
def _engine_state() -> str:
    """Hashes the whole engine as one module, which is far quicker than following its imports."""
    state = xxhash.xxh3_64()
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        state.update(file.read_bytes())
    return state.hexdigest()


def function_state(function: Callable[..., object]) -> list[str]:
    """Returns what identifies a function: its code, its name, and a partial's arguments."""
    plain = getattr(function, "func", function)
    bound = getattr(function, "args", ()), getattr(function, "keywords", {})
    return [code_state(plain), plain.__name__, repr(bound)]


def _own_source(name: str) -> Path | None:
    """Returns a module's file, unless it is a library's. Nothing is imported to find it."""
    top, *rest = name.split(".")
    folder = _own_folder(top)
    if folder is None:
        return None
    stem = folder.joinpath(top, *rest)
    files = [stem.with_suffix(".py"), stem / "__init__.py"]
    return next(filter(Path.is_file, files), None)


@functools.cache
def _libraries() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def _own_folder(top: str) -> Path | None:
    """Returns the folder that holds a top-level module or package, unless it is a library's."""
    try:
        spec = importlib.util.find_spec(top)
    except (ValueError, ImportError):
        return None
    if spec is None:
        return None
    locations = spec.submodule_search_locations or [spec.origin or ""]
    place = str(next(iter(locations)))
    if not place:
        return None
    is_this_project = top == __name__.partition(".")[0]
    if is_this_project or not place.startswith(_libraries()):
        return Path(place).parent
    return None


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
