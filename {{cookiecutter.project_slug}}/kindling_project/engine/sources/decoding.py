"""Files as lines of text."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
import pyarrow as pa

from ..errors import UserError
from .base import MAX_CELL_CHARACTERS

#: A compressed file may unpack to this many times its size, or to LEAST_ROOM if that is more.
MAX_EXPANSION, LEAST_ROOM = 200, 10**9
#: A compressed table up to this size is measured before it is parsed, so that refusing is quick.
MEASURED_FIRST = 1 << 24
#: Arrow reads a compressed file in pieces of this size.
READ_AHEAD = 1 << 16


def check_expansion(path: Path, unpacked: int) -> None:
    if unpacked > (limit := max(MAX_EXPANSION * path.stat().st_size, LEAST_ROOM)):
        raise UserError(
            f"{path} unpacks to over {limit / 1e9:,.1f} GB, past the limit of {MAX_EXPANSION} "
            "times its size. Unpack it yourself, and give the result."
        )


class _Unpacked(io.RawIOBase):
    """A compressed file's bytes, up to the limit."""

    def __init__(self, path: Path, stream: pa.NativeFile) -> None:
        self.path, self.stream, self.count = path, stream, 0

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


def _open_bytes(path: Path) -> Any:
    stream = pa.input_stream(str(path))
    if not isinstance(stream, pa.CompressedInputStream):
        return stream
    _measure_first(path)
    return io.BufferedReader(_Unpacked(path, stream), 1 << 20)


def _measure_first(path: Path) -> None:
    """Unpacking is far quicker than parsing. A large file is measured while it expands too fast."""
    is_small, block = path.stat().st_size <= MEASURED_FIRST, bytearray(1 << 22)
    with pa.OSFile(str(path)) as packed:
        stream = pa.CompressedInputStream(packed, pa.Codec.detect(str(path)).name)
        unpacked = _Unpacked(path, stream)
        while unpacked.readinto(block):
            if not is_small and unpacked.count < MAX_EXPANSION * (packed.tell() - READ_AHEAD):
                break


def detect_encoding(path: Path) -> str:
    """Among those that programs save by default. Given all, the library misreads even UTF-8."""
    with pa.input_stream(str(path)) as stream:
        head = stream.read(1 << 22)
    head = head if len(head) < 1 << 22 else head[: head.rfind(b"\n")]
    usual = ["utf_8", "utf_16", "cp1252"]
    matches = charset_normalizer.from_bytes(head, cp_isolation=usual, threshold=100)
    # Bytes that are valid Unicode are that, however odd. Other alphabets look messy as cp1252.
    sound = [match.encoding for match in matches if match.encoding != "cp1252" or match.chaos < 0.2]
    return min(sound, key=usual.index, default="utf_8")


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """The file as text, decompressed if its name ends in .gz, .bz2 or .zst."""
    encoding = codecs.lookup(encoding or detect_encoding(path)).name
    without_mark = "utf-8-sig" if encoding == "utf-8" else encoding
    try:
        with io.TextIOWrapper(_open_bytes(path), without_mark, newline="") as text:
            yield text
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8, or name its encoding, "
            "as in data.encoding=cp1252."
        ) from error


def read_text(path: Path, encoding: str | None, most: int = -1) -> str:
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


def given_names(names: Any) -> list[str]:
    """`data.label_names`: a list, or a file with a name on each line."""
    if not isinstance(names, str):
        return [str(name) for name in names]
    try:
        lines = read_text(Path(names).expanduser(), None).splitlines()
    except OSError as error:
        raise UserError(f"data.label_names must be a list or a file: {error}") from error
    return [line.strip() for line in lines if line.strip()]
