"""Decides whether a file or a folder is in one of the task's layouts, or holds tables."""

import codecs
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import datasets

from ..cache import Cache
from ..errors import UserError, listing
from ..fingerprints import file_state
from ..settings import DataSettings
from . import archives, arrow, decoding, grids, key_values, records, split_names, spreadsheets
from .base import Part, Reader, Request, split_named

READERS: dict[str, Reader] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".data", ".test"), grids.read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), spreadsheets.read_spreadsheet),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), records.read_records),
    **dict.fromkeys((".parquet", ".pq"), arrow.read_parquet),
    **dict.fromkeys(key_values.SUFFIXES, key_values.read_lmdb),
}


def suffix(name: str) -> str:
    """Returns a file's suffix in lower case, ignoring a final .gz, .bz2 or .zst."""
    return os.path.splitext(re.sub(r"\.(gz|bz2|zst)$", "", name.lower()))[1]


def list_files(folder: Path) -> list[str]:
    """Returns the sorted relative paths of a folder's files, except hidden ones.

    Symbolic links are followed, unless they form a cycle.
    """

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.")

    files = []
    for parent, children, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent).resolve()
        children[:] = [
            name
            for name in children
            if not name.startswith((".", "__MACOSX", "@eaDir"))
            and not here.is_relative_to((here / name).resolve())
        ]
        prefix = "".join(f"{name}/" for name in Path(parent).relative_to(folder).parts)
        files += [prefix + name for name in names if not name.startswith((".", "~$"))]
    return sorted(files)


def name_splits(files: list[str], chosen: split_names.Chosen) -> dict[str, str | None]:
    """Maps each file that should be read to the split that its path names, or to None.

    If a file names the training split, the files that name no split are not read. If all files
    name other splits, their names are ignored, so a lone ab_test.csv is not a test split.
    """
    # A competition's sample submission has the label's column, but made-up labels.
    files = [file for file in files if "submission" not in Path(file).name.lower()] or files
    splits = {file: split_names.split_of_file(file, chosen) for file in files}
    if "train" in splits.values():
        return {file: split for file, split in splits.items() if split}
    return dict.fromkeys(files) if all(splits.values()) else splits


def _is_saved_dataset(folder: Path) -> bool:
    one_split = all((folder / name).exists() for name in ("state.json", "dataset_info.json"))
    return one_split or (folder / "dataset_dict.json").exists()


class Finder:
    """Turns files and folders into Parts. `notes` tells the user what was skipped or assumed."""

    def __init__(self, settings: DataSettings, request: Request) -> None:
        self.settings = settings
        self.request = request
        self.cache = Cache(settings.cache_dir)
        #: The local folder of `data.files_in`.
        self.files_in = (
            Path(settings.files_in).expanduser().absolute() if settings.files_in else None
        )
        self.readers = {**READERS, **request.readers}
        self.notes: list[str] = []
        #: Questions that a new run must have answered.
        self.doubts: list[str] = []

    def file(self, path: Path) -> list[Part]:
        if parts := self._in_layout(path.parent, [path.name]):
            return parts
        if not path.name.lower().endswith(archives.SUFFIXES):
            reader = self.readers.get(suffix(path.name), self.readers[".txt"])
            is_text = reader in (grids.read_delimited, records.read_records, self.readers[".txt"])
            is_text = is_text and (suffix(path.name) in READERS or reader is self.readers[".txt"])
            if is_text and not self.settings.encoding:
                self._note_encoding(path)
            read = partial(reader, path, self.request, self.settings)
        elif archives.is_webdataset(path):
            read = partial(archives.read_webdataset, path, self.request)
        else:
            folder = archives.unpack(path, self.cache)
            tops = {file.partition("/")[0] for file in list_files(folder)}
            if len(tops) == 1:  # An archive often wraps everything in one folder.
                inner = folder / tops.pop()
                if inner.is_dir():
                    return self.folder(inner)
            return self.folder(folder)
        part = Part(str(path), read, file_state([path]), folder=path.parent)
        return [replace(part, size=path.stat().st_size, cut=self._cutter(path))]

    def _cutter(self, path: Path) -> Callable[[Part, int], list[Part]] | None:
        """Returns `Part.cut` for a file whose format lets a reader start in the middle."""
        reader = self.readers.get(path.suffix.lower())
        if reader is arrow.read_parquet:
            return partial(arrow.cut_parquet, path, self.request, self.settings)
        if reader is records.read_records and path.suffix.lower() != ".json":
            return partial(self._cut_json_lines, path)
        return None

    def _cut_json_lines(self, path: Path, part: Part, size: int) -> list[Part]:
        encoding = self.settings.encoding or decoding.detect_encoding(path)
        if codecs.lookup(encoding).name != "utf-8":
            return [part]
        return records.cut_json_lines(path, self.request, part, size)

    def folder(self, folder: Path, files: list[str] | None = None) -> list[Part]:
        """Returns a folder's parts. `files` limits them to those that a glob pattern matched."""
        if files is None and _is_saved_dataset(folder):
            return self.dataset(datasets.load_from_disk(str(folder)), str(folder))
        files = list_files(folder) if files is None else files
        files = [file for file in files if not file.endswith(("lock.mdb", "mdb-lock"))]
        if parts := self._in_layout(folder, files):
            return parts
        tables = [file for file in files if suffix(file) in self.readers]
        packed = [file for file in files if file.lower().endswith(archives.SUFFIXES)]
        # If no table fits, they are read anyway, so that the error names the missing column.
        splits = name_splits(
            self.fitting_tables(folder, files) or packed or tables, self.settings.splits
        )
        if not splits:
            wanted = [*itertools.chain(*self.request.file_roles.values()), *self.readers]
            raise UserError(f"{folder} has no data files. Looked for {listing(wanted, 12)}.")
        self.note_unused(folder, files, splits)
        return self.tables(folder, splits)

    def dataset(self, dataset: object, name: str) -> list[Part]:
        if isinstance(dataset, Mapping):
            self.doubts += split_names.pooling_doubts(map(str, dataset), self.settings.splits, name)
        return arrow.dataset_parts(dataset, name, self.request, self.settings, self.notes)

    def tables(self, folder: Path, splits: dict[str, str | None]) -> list[Part]:
        self.doubts += split_names.file_doubts(splits, self.settings.splits, str(folder))
        return [
            replace(part, split=split or part.split)
            for file, split in splits.items()
            for part in self.file(folder / file)
        ]

    def fitting_tables(self, folder: Path, files: list[str]) -> list[str]:
        """Returns the files of every suffix for which some file has the task's columns.

        Going by the suffix avoids opening every shard.
        """
        kinds = set()
        for file in files:
            if suffix(file) not in kinds and self.has_columns(folder / file):
                kinds.add(suffix(file))
        return [file for file in files if suffix(file) in kinds]

    def has_columns(self, path: Path) -> bool:
        kind = suffix(path.name)
        if kind not in self.readers or (kind == ".txt" and self.request.file_roles):
            return False
        with suppress(UserError, ValueError):
            table = next(iter(self.file(path)[0].read()), None)
            if table is not None:
                return not self.request.in_file or self.request.is_header(table.column_names)
        return False

    def with_file_folder(self, part: Part) -> Part:
        """Sets the folder that the file names in a part's rows are relative to.

        That is `data.files_in` if it is set. Otherwise the subfolders beside a table are searched,
        because a table often names files without the subfolder that holds them all.
        """
        if self.files_in:
            part = replace(part, folder=self.files_in)
        is_table = os.path.isfile(part.name) and suffix(part.name) in self.readers
        if not (is_table and self.request.file_roles):
            return part
        # These errors are reported later, when the part is read in full.
        with suppress(OSError, ValueError, StopIteration):
            table = next(filter(len, part.read()))
            column = table[next(filter(self.request.is_file_column, table.column_names))]
            names = [name for name in column[:20].to_pylist() if isinstance(name, str) and name]
            if names and not any((part.folder / name).is_file() for name in names):
                return self._with_holder(part, names)
        return part

    def _with_holder(self, part: Part, names: list[str]) -> Part:
        """Finds the folder that holds the named files, and any suffixes that the names lack."""
        known = [*itertools.chain(*self.request.file_roles.values())]
        folders = [part.folder]
        if not self.settings.files_in:
            folders += sorted(filter(Path.is_dir, part.folder.iterdir()))
            # Kaggle's archives often unpack to train/train.
            folders += [inner for f in folders[1:] if (inner := f / f.name).is_dir()]
        for suffixes in ([], [*known, *map(str.upper, known)]):
            files = [name + end for name in names for end in suffixes or [""]]
            holders = [f for f in folders if any((f / file).is_file() for file in files)]
            if len(holders) > 1:  # The folders train and test may both number their files from 0.
                holders = [folder for folder in holders if split_named(folder.name) == part.split]
            if len(holders) == 1:
                return replace(part, folder=holders[0], suffixes=tuple(suffixes))
        return part

    def note_unused(self, folder: Path | str, files: list[str], used: Iterable[str]) -> None:
        if unused := sorted(set(files) - set(used)):
            self.notes.append(f"Not read in {folder}: {listing(unused)}.")

    def _in_layout(self, folder: Path, files: list[str]) -> list[Part] | None:
        for layout in self.request.layouts:
            if parts := layout(self, folder, files):
                return parts
        return None

    def _note_encoding(self, path: Path) -> None:
        note = f"{path.name} is read as Windows-1252. If its text looks wrong, set data.encoding."
        with suppress(OSError):  # The reader reports this error later.
            if note not in self.notes and decoding.detect_encoding(path) == "cp1252":
                self.notes.append(note)
