"""Decides what a path is, and which of its files belong to which split."""

import glob
import importlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from ...errors import UserError, listing, nearest
from ..cache import Cache, file_state
from ..settings import DataSettings
from . import archives, decoding, folders, grids, pairing, prose, records
from .base import SPLIT_NAMES, Part, Request, split_named

READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".data", ".test"), grids.read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), grids.read_spreadsheet),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), records.read_json),
    **dict.fromkeys((".conll", ".conllu", ".iob", ".bio", ".annotated"), prose.read_tagged),
    **dict.fromkeys((".parquet", ".pq"), records.read_parquet),
}
PLAIN_READERS = {
    "lines": grids.read_delimited,
    "passages": prose.read_passages,
    "tagged": prose.read_tagged,
}
ARRAY_SUFFIXES = (".npy", ".h5", ".hdf5")


def _suffix(name: str) -> str:
    return os.path.splitext(re.sub(r"\.(gz|bz2|zst)$", "", name.lower()))[1]


class Locator:
    """Turns `data.path` and its siblings into Parts, and notes the files that it passes over."""

    def __init__(self, settings: DataSettings, request: Request, cache: Cache) -> None:
        self.settings, self.wanted, self.cache = settings, request, cache
        # Of two recordings, each has only some of the columns, and both have a time.
        self.request = pairing.timed(request, settings) if settings.pair.path else request
        self.notes: list[str] = []

    def parts(self, dataset: Any = None) -> list[Part]:
        """`dataset` takes the place of `data.path`: Hugging Face datasets, or a generator."""
        settings = self.settings
        parts = self._sources("path", settings.path) if dataset is None else self._object(dataset)
        for split, paths in (
            ("validation", settings.validation_path),
            ("test", settings.test_path),
        ):
            if paths is not None:
                given = self._sources(f"{split}_path", paths)
                given = [part for part in given if part.split == split] or given
                states = [part.state for part in given]
                parts = [part for part in parts if part.split != split and part.state not in states]
                parts += [replace(part, split=split) for part in given]
        if settings.pair.path:
            parts = self._paired(parts)
        elif self.request.file_roles:
            parts = [self._with_file_folder(part) for part in parts]
        return sorted(parts, key=lambda part: ("train", "validation", "test").index(part.split))

    def _with_file_folder(self, part: Part) -> Part:
        """A table often names files without the subfolder that holds them all."""
        if self.settings.files_in:
            return replace(part, folder=Path(self.settings.files_in).expanduser().absolute())
        if not os.path.isfile(part.name) or _suffix(part.name) not in READERS:
            return part
        with suppress(OSError, ValueError, StopIteration):  # reading proper reports what is wrong
            table = next(filter(len, part.read()))
            column = table[next(filter(self.request.is_file_column, table.column_names))]
            names = [name for name in column[:20].to_pylist() if isinstance(name, str) and name]
            if names and not any((part.folder / name).is_file() for name in names):
                inner = filter(Path.is_dir, part.folder.iterdir())
                holders = [f for f in inner if any((f / name).is_file() for name in names)]
                if len(holders) == 1:
                    return replace(part, folder=holders[0])
        return part

    def _paired(self, parts: list[Part]) -> list[Part]:
        path = Path(str(self.settings.pair.path)).expanduser().absolute()
        self.request = pairing.timed(self.wanted, self.settings, second=True)
        if not (second := pairing.timed_files(path, self.wanted, self.request)):
            second = list(map(self._with_file_folder, self._path(str(path))))
        parts = list(map(self._with_file_folder, parts))
        return pairing.pair(parts, second, self.wanted, self.settings, self.cache, self.notes)

    def _in_layout(self, path: Path, files: list[str] | None = None) -> list[Part] | None:
        if not self.request.layout:
            return None
        module = importlib.import_module(f".{self.request.layout}", __package__)
        return module.find_parts(path, files, self.request, self.settings, self.cache, self.notes)

    def _sources(self, key: str, paths: Any) -> list[Part]:
        parts, named = [], []
        for source in paths if isinstance(paths, list) else [paths]:
            source = source if isinstance(source, dict) else {"path": source}
            if not source.get("path") or source.keys() - {"path", "map"}:
                raise UserError(f"data.{key} takes a path, or a list of paths or of {{path, map}}.")
            found = self._path(str(source["path"]))
            parts += [replace(part, map=source.get("map")) for part in found]
            named += [split_named(Path(str(source["path"])).name)] * len(found)
        if "train" in named:  # as in a folder, names give the splits if one is the training split
            pairs = zip(parts, named, strict=True)
            return [
                replace(part, split=name) if name and part.split == "train" else part
                for part, name in pairs
            ]
        return parts

    def _path(self, text: str) -> list[Part]:
        path = Path(text).expanduser().absolute()
        if path.is_file():
            return self._file(path)
        if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
            return self._object(datasets.load_from_disk(str(path)), text)
        if path.is_dir():
            return self._folder(path, folders.list_files(path))
        # The part that exists is taken literally, so brackets in it are no pattern.
        root = next(parent for parent in path.parents if parent.is_dir())
        matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
        if files := sorted(Path(name).as_posix() for name in matches if (root / name).is_file()):
            return self._folder(root, files)
        step = path.relative_to(root).parts[0]
        close = nearest(step, os.listdir(root))
        absent = f"{text} does not exist." + (f" Did you mean {root / close}?" if close else "")
        like_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text) and root == Path.cwd()
        if like_hub and _suffix(text) not in (*READERS, *ARRAY_SUFFIXES, *archives.SUFFIXES):
            return self._hub(text, absent)
        raise UserError(absent if close else f"{absent} Check the path.")

    def _hub(self, name: str, absent: str) -> list[Part]:
        config, revision = self.settings.hub_config, self.settings.hub_revision
        try:
            dataset = datasets.load_dataset(
                name, config, revision=revision, streaming=self.settings.streaming
            )
        except Exception as error:  # the Hub client has no one base class for its failures
            raise UserError(
                f"{absent} As a Hub data set it did not load either: {str(error)[:400]} "
                "(data.hub_config and data.hub_revision choose among a set's versions.)"
            ) from error
        return self._object(dataset, name)

    def _object(self, dataset: Any, name: str = "data.dataset") -> list[Part]:
        splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
        parts = []
        for key, rows in splits.items():
            if not (split := split_named(str(key)) or ("train" if len(splits) == 1 else None)):
                self.notes.append(f"Not read from {name}: its split {key!r}.")
                continue
            state: object = [name, self.settings.hub_config, self.settings.hub_revision]
            if isinstance(rows, datasets.Dataset):
                files = [file["filename"] for file in rows.cache_files]
                state = [rows._fingerprint, file_state(files)]
            elif not self.settings.streaming:
                raise UserError(f"{name} has no length, so it needs data.streaming=true.")
            if isinstance(rows, datasets.Dataset | datasets.IterableDataset):
                read = partial(records.read_dataset, rows, self.request)
            else:
                read = partial(_read_generator, rows, self.settings.batch_size)
            endless = read.func is _read_generator
            parts.append(Part(f"{name} ({key})", read, state, split, Path.cwd(), endless=endless))
        return parts

    def _file(self, path: Path) -> list[Part]:
        suffix = _suffix(path.name)
        if any(suffix in suffixes for suffixes in self.request.file_roles.values()):
            return self._folder(path.parent, [path.name])
        if parts := self._in_layout(path):
            return parts
        if suffix in ARRAY_SUFFIXES:
            return [self._arrays([path])]
        if not path.name.lower().endswith(archives.SUFFIXES):
            reader = READERS.get(suffix, grids.read_delimited)
            if suffix in (".txt", ".md") or suffix not in READERS:
                reader = PLAIN_READERS[self.request.plain_text]
            if reader is grids.read_delimited and not self.settings.encoding:
                self._note_encoding(path)
            read = partial(reader, path, self.request, self.settings)
        elif archives.is_webdataset(path):
            read = partial(archives.read_webdataset, path, self.request)
        else:
            folder = archives.unpack(path, self.cache)
            files = folders.list_files(folder)
            tops = {file.partition("/")[0] for file in files}
            if len(tops) == 1 and (inner := folder / tops.pop()).is_dir():
                return self._path(str(inner))
            return self._path(str(folder))
        return [Part(str(path), read, file_state([path]), folder=path.parent)]

    def _note_encoding(self, path: Path) -> None:
        note = f"{path.name} is read as Windows-1252. If its letters are others, set data.encoding."
        with suppress(OSError):  # which the reader reports
            if note not in self.notes and decoding.detect_encoding(path) == "cp1252":
                self.notes.append(note)

    def _arrays(self, paths: list[Path]) -> Part:
        read = partial(records.read_arrays, paths, self.request)
        return Part(listing(paths), read, file_state(paths))

    def _folder(self, folder: Path, files: list[str]) -> list[Part]:
        if found := self._in_layout(folder, files):
            return found
        tables = [file for file in files if _suffix(file) in READERS]
        role, suffixes = next(iter(self.request.file_roles.items()), ("text", (".txt",)))
        items = [file for file in files if file.lower().endswith(suffixes)]
        if not self.request.file_roles:  # a text per file, if they stand in subfolders
            whole = "text" in self.request.required and self.request.plain_text == "lines"
            items = [file for file in items if "/" in file and whole]
            tables = [file for file in tables if not items or _suffix(file) != ".txt"]
        # Beside other data, a table counts only if it has the columns that the task needs.
        fitting, kinds = [], set[str]()
        for file in tables:  # of shards, one is enough to look into
            if (items or _suffix(file) not in kinds) and self._has_columns(folder / file):
                fitting.append(file)
                kinds.add(_suffix(file))
        if items and not (fitting and len(self.request.required) > 1):
            lists = [f for f in files if f.endswith(".txt") and Path(f).stem.lower() in SPLIT_NAMES]
            used = [file for file in items if file not in lists]
            parts = folders.class_folders(folder, used, lists, role, self.request, self.settings)
            used += lists
        else:
            others = [f for f in files if f.lower().endswith(ARRAY_SUFFIXES + archives.SUFFIXES)]
            like_fitting = [file for file in tables if _suffix(file) in kinds]
            named = [file for file in like_fitting if file in fitting or split_named(file)]
            parts, used = self._tables(
                folder, (named if items else like_fitting) or others or tables
            )
            if items:
                self.notes.append(
                    f"The rows are those of {listing(used)}. Of the {len(items):,} files in "
                    f"{folder}, any that it does not name are not used."
                )
            used += items
        if not parts:
            wanted = listing([*(suffixes if self.request.file_roles else ()), *READERS], 12)
            raise UserError(f"{folder} has no data files. Looked for {wanted}.")
        if unused := sorted(set(files) - set(used)):
            self.notes.append(f"Not read in {folder}: {listing(unused)}.")
        return parts

    def _has_columns(self, path: Path) -> bool:
        if _suffix(path.name) == ".txt" and self.request.file_roles:
            return False
        with suppress(UserError, ValueError):
            for table in itertools.islice(self._file(path)[0].read(), 1):
                return not self.request.in_file or self.request.is_header(table.column_names)
        return False

    def _tables(self, folder: Path, files: list[str]) -> tuple[list[Part], list[str]]:
        splits = {file: split_named(file) for file in files}
        if "train" in splits.values():
            files = [file for file in files if splits[file]]
        elif all(splits.values()):  # such as ab_test_2024.csv: with no training file, no splits
            splits = dict.fromkeys(files)
        parts, arrays = [], defaultdict(list)
        for file in files:
            if _suffix(file) == ".npy":
                arrays[splits[file] or "train", Path(file).parent].append(folder / file)
            else:
                found = self._file(folder / file)
                parts += [replace(part, split=splits[file] or part.split) for part in found]
        parts += [replace(self._arrays(paths), split=key[0]) for key, paths in arrays.items()]
        return parts, files


def _read_generator(rows: Any, batch_rows: int) -> Iterator[pa.Table]:
    return records.from_records(rows() if callable(rows) else rows, batch_rows)
