"""Opens files as text. It detects their encoding, and decompresses them up to a size limit."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import charset_normalizer
import pyarrow as pa

from ..errors import UserError
from .base import MAX_CELL_CHARACTERS

#: A compressed file may unpack to this many times its size, or to LEAST_ROOM if that is more.
MAX_EXPANSION = 200
LEAST_ROOM = 10**9
#: A compressed file up to this size is always checked against that limit before it is parsed.
MEASURED_FIRST = 1 << 24
#: Arrow reads a compressed file in pieces of this size.
READ_AHEAD = 1 << 16
#: The letters of the languages whose code pages have the same bytes as Western Europe's.
RIVAL_ALPHABETS = {
    "cp1254": ["çğıöşüâîû"],
    "cp1250": ["ąćęłńóśźż", "áčďéěíňóřšťúůýž", "áäčďéíľňóôšťúýž", "áéíóöőúüű", "ăâîşţ", "čćđšž"],
    "cp1257": ["ąčęėįšųūž", "āčēģīķļņšūž"],
}


def check_expansion(path: Path, unpacked: int) -> None:
    limit = max(MAX_EXPANSION * path.stat().st_size, LEAST_ROOM)
    if unpacked > limit:
        raise UserError(
            f"{path} unpacks to over {limit / 1e9:,.1f} GB, past the limit of {MAX_EXPANSION} "
            "times its size. Unpack it yourself, and use the unpacked data."
        )


class _Unpacked(io.RawIOBase):
    """A stream of decompressed bytes that raises an error once they pass the size limit."""

    def __init__(self, path: Path, stream: pa.NativeFile) -> None:
        self.path = path
        self.stream = stream
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self.stream.readinto(buffer)
        self.count += count
        check_expansion(self.path, self.count)
        return count

    def close(self) -> None:
        self.stream.close()
        super().close()


def _open_bytes(path: Path) -> BinaryIO:
    stream = pa.input_stream(str(path))
    if not isinstance(stream, pa.CompressedInputStream):
        return stream
    _measure_first(path)
    return io.BufferedReader(_Unpacked(path, stream), 1 << 20)


def _measure_first(path: Path) -> None:
    """Unpacks a file without parsing it, so that one over the size limit is refused quickly.

    For a large file, the check stops as soon as the expansion so far is within the limit.
    """
    is_small = path.stat().st_size <= MEASURED_FIRST
    block = bytearray(1 << 22)
    with pa.OSFile(str(path)) as packed:
        stream = pa.CompressedInputStream(packed, pa.Codec.detect(str(path)).name)
        unpacked = _Unpacked(path, stream)
        while unpacked.readinto(block):
            if not is_small and unpacked.count < MAX_EXPANSION * (packed.tell() - READ_AHEAD):
                break


def detect_encoding(path: Path) -> str:
    """Chooses among the encodings that programs save in by default.

    If charset_normalizer may choose among all encodings, it misreads even UTF-8.
    """
    head_bytes = 1 << 22
    with pa.input_stream(str(path)) as stream:
        head = stream.read(head_bytes)
    if len(head) >= head_bytes:
        head = head[: head.rfind(b"\n")]
    usual = ["utf_8", "utf_16", "cp1252"]
    matches = charset_normalizer.from_bytes(head, cp_isolation=usual, threshold=100)
    # Valid UTF-8 or UTF-16 is accepted however odd its text is. cp1252 is accepted only if its text
    # looks tidy, which text in another alphabet does not.
    plausible = [
        match.encoding for match in matches if match.encoding != "cp1252" or match.chaos < 0.2
    ]
    encoding = min(plausible, key=usual.index, default="utf_8")
    if encoding == "cp1252":
        _check_code_page(head, path)
    return encoding


def _check_code_page(head: bytes, path: Path) -> None:
    """Refuses text that has other letters, all of one language, in another Windows code page."""
    words = re.findall(rb"[A-Za-z]*[\x80-\xff][A-Za-z\x80-\xff]*", head[: 1 << 18])
    for code_page, alphabets in RIVAL_ALPHABETS.items():
        readings = [
            [word.decode(page, "replace") for page in ("cp1252", code_page)] for word in words
        ]
        differing = [pair for pair in readings if pair[0] != pair[1] and len(pair[0]) > 1]
        text = "".join(rival for _, rival in readings if len(rival) > 1).lower()
        letters = [letter for letter in text if letter.isalpha() and not letter.isascii()]
        changes_letters = [pair for pair in differing if pair[1].isalpha()]
        fitting = max(sum(letter in alphabet for letter in letters) for alphabet in alphabets)
        if changes_letters and fitting >= 0.98 * len(letters):
            western, rival = changes_letters[0]
            raise UserError(
                f"{path} is not UTF-8, and its encoding is uncertain. Set data.encoding=cp1252 if "
                f"{western!r} is right, or data.encoding={code_page} if {rival!r} is."
            )


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Opens a file as text. It is decompressed if its name ends in .gz, .bz2 or .zst."""
    encoding = codecs.lookup(encoding or detect_encoding(path)).name
    codec = "utf-8-sig" if encoding == "utf-8" else encoding  # This drops a byte order mark.
    try:
        with io.TextIOWrapper(_open_bytes(path), codec, newline="") as text:
            yield text
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8, or name its encoding, "
            "as in data.encoding=cp1252."
        ) from error


def read_text(path: Path, encoding: str | None, most: int = -1) -> str:
    """Returns a file's text, decoded and decompressed. `most` limits the number of characters."""
    with open_text(path, encoding) as text:
        return text.read(most)


def read_lines(text: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_CELL_CHARACTERS + 1), "")):
        if len(line) > MAX_CELL_CHARACTERS:
            raise UserError(
                f"Line {number + 1:,} of {path} is over the limit of {MAX_CELL_CHARACTERS:,} "
                "characters. Split it into shorter rows."
            )
        yield line


def given_names(names: str | Iterable[object]) -> list[str]:
    """Returns the names in `data.label_names`, which is a list or a file with one name per line."""
    if not isinstance(names, str):
        return [str(name) for name in names]
    try:
        lines = read_text(Path(names).expanduser(), None).splitlines()
    except OSError as error:
        raise UserError(f"data.label_names must be a list or a file: {error}") from error
    return [line.strip() for line in lines if line.strip()]
