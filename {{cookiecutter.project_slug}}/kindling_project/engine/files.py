"""Writes files atomically: a reader, or a job after a crash, never sees a half-written file."""

import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from .errors import UserError


def local_path(key: str, value: str | Path) -> Path:
    """Returns a setting's path, and refuses a URL. `Path` would read s3://x as the folder `s3:`."""
    if address := re.match(r"([A-Za-z][\w+.:-]+):/", str(value)):
        raise UserError(
            f"{key} cannot be an address of this kind here ({address[1]}://). Give a local folder "
            "or a mounted disk. docs/storage.md says where a bucket can be used."
        )
    return Path(value).expanduser()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk or a missing permission under `path` into a UserError."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose a "
            "writable folder, then repeat the command. Files written earlier are unharmed."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` once it is complete and flushed to the disk."""
    # The temporary file is beside the target, since a rename is atomic only within one file system.
    # Its name is unique, so that two jobs with the same output do not write into one file.
    partial = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:12]}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_partial_files(folder: Path) -> None:
    """Removes the temporary files of killed jobs. No other job may be writing in `folder`."""
    for partial in folder.glob(".*.partial"):
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields a folder that becomes `path` once it is complete. `path` must be absent or empty."""
    with writing(path):
        path.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", path.absolute().parent) as scratch:
            folder = Path(scratch, "new")
            folder.mkdir()  # Unlike the temporary folder, this one gets the usual permissions.
            yield folder
            if path.exists():
                path.rmdir()
            folder.rename(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Holds a lock file, creating its folder. Raises UserError(refusal) if another job holds it."""
    # The workers of a job that was just killed keep its lock for up to five seconds.
    lock = FileLock(path, timeout=7)
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(refusal) from None
    try:
        yield
    finally:
        lock.release()
