"""Reads the questions of SQuAD's JSON form, each with its paragraph."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from ..errors import UserError
from ..fingerprints import file_state
from ..sources.base import Part
from ..sources.decoding import read_text
from ..sources.files import Finder, name_splits, suffix
from ..sources.records import from_records


def find_squad(finder: Finder, folder: Path, files: list[str]) -> list[Part] | None:
    """This function is a Layout. An article's title is in the column `title`."""
    encoding = finder.settings.encoding
    starts = {f: read_text(folder / f, encoding, 1000) for f in files if suffix(f) == ".json"}
    found = [file for file, text in starts.items() if '"data"' in text and '"paragraphs"' in text]
    return [
        Part(
            str(folder / file),
            partial(_read, folder / file, finder.request.columns, encoding),
            file_state([folder / file]),
            split or "train",
        )
        for file, split in name_splits(found, finder.settings.splits).items()
    ]


def _read(path: Path, names: dict[str, str], encoding: str | None) -> Iterator[pa.Table]:
    try:
        records = [
            {
                names["query"]: question["question"],
                names["passage"]: paragraph["context"],
                "title": article.get("title"),
            }
            for article in json.loads(read_text(path, encoding))["data"]
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
            if not question.get("is_impossible")
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} begins like a SQuAD file, and is not one: {error!r}.") from error
    return from_records(records, 4096)
