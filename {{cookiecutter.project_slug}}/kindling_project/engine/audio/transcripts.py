"""Pairs recordings with the transcripts that lie beside them as text files."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from ..fingerprints import digest
from ..sources.base import LEFT_OUT, REASON, ROW, Part, split_named
from ..sources.decoding import read_text
from ..sources.files import Finder
from ..sources.records import from_records

#: The lines of Sphinx, of LJSpeech, and of Kaldi and LibriSpeech.
LINES = (
    re.compile(r"(?:<s>)?(?P<text>.*?)(?:</s>)?\s*\((?P<name>[^()\s]+)\)"),
    re.compile(r"(?P<name>[^|]+)\|(?:.*\|)?(?P<text>.*)"),
    re.compile(r"(?P<name>\S+)\s+(?P<text>.*)"),
)
LIST_NAMES = re.compile(r".*\.(txt|trans|transcription|csv|tsv)|(.*/)?text", re.IGNORECASE)


def find_transcripts(finder: Finder, folder: Path, files: list[str]) -> list[Part] | None:
    """This function is a Layout. It leaves tables with a header to the next one."""
    request = finder.request
    recordings = [file for file in files if file.lower().endswith(request.file_roles["audio"])]
    if "text" not in request.required or not recordings or finder.fitting_tables(folder, files):
        return None
    found = dict(_transcripts(finder, folder, files, recordings))
    if not found:
        return None
    splits = {
        file: split_named(found.get(file, ("", ""))[1]) or split_named(file) for file in recordings
    }
    has_training = "train" in splits.values()
    labelled_splits = {splits[file] for file in found}
    records = defaultdict(list)
    for file in recordings:
        reason = None if file in found else "it has no transcript"
        if splits[file] not in labelled_splits:
            reason = f"{LEFT_OUT}: its split has no transcripts"
        cells = {
            request.columns["audio"]: file,
            request.columns["text"]: found.get(file, [None])[0],
        }
        split = splits[file] if has_training else None
        records[split or "train"].append({ROW: file, REASON: reason} | cells)
    return [
        Part(
            str(folder), partial(from_records, own, 256), [str(folder), digest(own)], split, folder
        )
        for split, own in records.items()
    ]


def _transcripts(
    finder: Finder, folder: Path, files: list[str], recordings: list[str]
) -> Iterator[tuple[str, tuple[str, str]]]:
    """Yields recordings, each with its transcript and the file that has it."""
    by_path = {file.rpartition(".")[0]: file for file in recordings}
    by_name = defaultdict(list)
    for path, file in by_path.items():
        for name in {path, file, PurePosixPath(path).name, PurePosixPath(file).name}:
            by_name[name].append(file)
    absent = 0
    for file in files:
        stem, _, kind = file.rpartition(".")
        if stem in by_path and kind.lower() in ("txt", "lab"):
            yield by_path[stem], (read_text(folder / file, finder.settings.encoding).strip(), file)
        elif LIST_NAMES.fullmatch(file):
            lines = read_text(folder / file, finder.settings.encoding).splitlines()
            forms = [
                list(filter(None, map(form.fullmatch, map(str.strip, lines)))) for form in LINES
            ]
            matches = max(forms, key=lambda own: sum(line["name"] in by_name for line in own))
            known = [line for line in matches if line["name"] in by_name]
            absent += len(matches) - len(known) if known else 0
            for line in known:
                named = by_name[line["name"]]
                if len(named) > 1:  # Each split's folder may number its recordings from 1.
                    named = [each for each in named if split_named(each) == split_named(file)]
                if len(named) == 1:
                    yield named[0], (line["text"].strip(), file)
    if absent:
        finder.notes.append(f"{absent:,} transcripts in {folder} have no recording.")
