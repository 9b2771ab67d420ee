"""Writes predictions that are files, such as masks, into a folder beside the table of them."""

import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import pyarrow as pa

from ..errors import UserError
from ..files import read_json, replacing_folder, write_json
from ..fingerprints import digest

#: This file lists the others with their hashes, which shows that nobody has edited them since.
LIST = ".predictions.json"


def with_files_written(
    tables: Iterator[pa.Table], output: Path, suffixes: Mapping[str, str]
) -> Iterator[pa.Table]:
    """Yields the tables with paths in place of bytes. Each path is relative to `output`."""
    folder = output.with_name(f"{output.stem}_files")
    _check_replaceable(folder)
    written: dict[str, str] = {}
    with replacing_folder(folder) as scratch:
        for table in tables:
            for column in suffixes.keys() & set(table.column_names):
                paths: list[str | None] = []
                for row, cell in zip(table["row"].to_pylist(), table[column], strict=True):
                    if not cell.is_valid:
                        paths.append(None)
                        continue
                    name = _free_name(row, suffixes[column], written)
                    (scratch / name).write_bytes(cell.as_py())
                    written[name.lower()] = digest(cell.as_py().hex())
                    paths.append(f"{folder.name}/{name}")
                place = table.column_names.index(column)
                table = table.set_column(place, column, pa.array(paths, pa.string()))
            yield table
        write_json(scratch / LIST, written)
        _check_replaceable(folder)
        shutil.rmtree(folder, ignore_errors=True)


def _free_name(row: str, suffix: str, taken: Mapping[str, str]) -> str:
    """Names a file after its row, which may be any text."""
    stem = re.sub(r"\W+", "_", re.sub(r"\.[A-Za-z]{3,4}$", "", row))[-50:]
    name = stem + suffix
    return f"{stem}-{len(taken)}{suffix}" if name.lower() in taken else name


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    known = read_json(folder / LIST) if (folder / LIST).is_file() else {}
    for file in folder.iterdir() if folder.is_dir() else [folder]:
        is_own = file.is_file() and known.get(file.name.lower()) == digest(file.read_bytes().hex())
        if not is_own and file.name not in (LIST, ".DS_Store"):
            raise UserError(f"{file} is not an earlier prediction. Choose another output.")
