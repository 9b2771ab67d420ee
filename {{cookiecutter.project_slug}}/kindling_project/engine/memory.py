"""Tunes glibc's allocator, which a CPU's tensors come from. On other systems this does nothing."""

import ctypes
import sys
from functools import cache
from typing import Any

import psutil

#: By how much a process may grow before its free memory is handed back.
SLACK = 1 << 26


@cache
def _glibc() -> Any:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    return library if hasattr(library, "malloc_trim") else None


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and each step would fault them in again."""
    if library := _glibc():
        trim_threshold, mmap_threshold = -1, -3
        library.mallopt(trim_threshold, 1 << 30)
        library.mallopt(mmap_threshold, 1 << 28)  # an embedding's gradient must fit under it


class Trimmer:
    """Call it after each batch of a loop that keeps small results.

    Those results come to lie between the large blocks that a batch frees, and glibc then often
    cannot reuse the blocks. Without this, the process would grow with every batch.
    """

    def __init__(self) -> None:
        self.needed: int | None = None

    def __call__(self) -> None:
        resident = psutil.Process().memory_info().rss
        if self.needed is None:
            self.needed = resident
        elif resident > self.needed + SLACK and (library := _glibc()):
            library.malloc_trim(0)
            self.needed = None
