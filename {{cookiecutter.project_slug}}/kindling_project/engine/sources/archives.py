"""Reads zip and tar files. WebDataset shards are read in place, and other archives are unpacked."""

import itertools
import json
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

import pyarrow as pa

from ..cache import Cache
from ..errors import UserError
from ..fingerprints import file_state
from .base import REASON, ROW, Request
from .decoding import check_expansion
from .records import from_records

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
MAX_SAMPLE_BYTES = 1 << 30


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"Cannot unpack {path}: {error}. Pack or copy it again.") from error


def unpack(path: Path, cache: Cache) -> Path:
    """Unpacks an archive into the cache, and returns the folder that holds its files."""

    def build(folder: Path) -> None:
        free = shutil.disk_usage(folder).free
        total = 0

        def admit(name: str, size: int) -> None:
            nonlocal total
            total += size + 4096  # Even an empty file takes disk space.
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise UserError(f"{path} holds {name!r}, which points outside it. Repack it.")
            check_expansion(path, total)
            if total > free:
                raise UserError(f"{path} unpacks to more than the free space of {cache.folder}.")

        with _opening(path):
            if path.suffix.lower() == ".zip":
                with zipfile.ZipFile(path) as zipped:
                    for entry in zipped.infolist():
                        admit(entry.filename, entry.file_size)
                    zipped.extractall(folder)
            else:
                with tarfile.open(path) as archive:
                    for member in archive:
                        admit(member.name, member.size)
                        archive.extract(member, folder, filter="data")

    return cache.entry("unpacked", file_state([path]), build)


def _is_sample_file(member: tarfile.TarInfo) -> bool:
    """Leaves out hidden files, such as the ._NAME that macOS adds beside each file."""
    return member.isfile() and not PurePosixPath(member.name).name.startswith(".")


def _sample_key(member: tarfile.TarInfo) -> str:
    path = PurePosixPath(member.name)
    return str(path.with_name(path.name.partition(".")[0]))


def is_webdataset(path: Path) -> bool:
    """Says whether the first two files of a tar belong to one sample, as 0.jpg and 0.cls do."""
    if path.suffix.lower() == ".zip":
        return False
    with _opening(path), tarfile.open(path, "r|*") as archive:
        first = list(itertools.islice(filter(_is_sample_file, archive), 2))
    annotated = any(member.name.endswith((".cls", ".json", ".txt")) for member in first)
    return len(first) == 2 and annotated and _sample_key(first[0]) == _sample_key(first[1])


def read_webdataset(path: Path, request: Request) -> Iterator[pa.Table]:
    """Reads a shard. A sample's .cls is its label, .txt its text, and .json its other columns."""
    names = request.columns
    text_columns = {".cls": names.get("label", "label"), ".txt": names.get("text", "text")}
    file_columns = {end: names[role] for role, ends in request.file_roles.items() for end in ends}

    def samples(archive: tarfile.TarFile) -> Iterator[dict[str, object]]:
        unpacked = 0
        for key, members in itertools.groupby(filter(_is_sample_file, archive), _sample_key):
            sample: dict[str, object] = {ROW: key}
            for member in members:
                suffix = PurePosixPath(member.name).suffix.lower()
                if member.size > MAX_SAMPLE_BYTES:
                    raise UserError(f"{member.name} in {path} is over the limit of 1 GiB.")
                unpacked += member.size
                check_expansion(path, unpacked)
                content = archive.extractfile(member).read()  # type: ignore[union-attr]
                try:
                    if suffix in file_columns:
                        sample[file_columns[suffix]] = content
                    elif suffix in text_columns:
                        sample[text_columns[suffix]] = content.decode()
                    elif suffix == ".json":
                        sample = json.loads(content) | sample
                except (ValueError, TypeError) as error:
                    sample[REASON] = f"unreadable {suffix} file: {error}"
            yield sample

    with _opening(path), tarfile.open(path, "r|*") as archive:
        yield from from_records(samples(archive), request.batch_rows)
