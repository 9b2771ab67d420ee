"""Tunes glibc's allocator, which allocates CPU tensors. Without glibc, this does nothing."""

import ctypes
import sys
from functools import cache

import psutil

#: How many bytes a process may grow by before its free memory is returned to the system.
SLACK = 1 << 26
#: These constants are from malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@cache
def _glibc() -> ctypes.CDLL | None:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    return library if hasattr(library, "malloc_trim") else None


def return_freed_memory() -> None:
    """Has glibc give each large block back at once. FSDP's buffers would otherwise fragment it."""
    if library := _glibc():
        library.mallopt(M_MMAP_THRESHOLD, 1 << 18)


def keep_freed_memory() -> None:
    """Stops glibc from returning large freed blocks, which each step would page-fault in again."""
    if library := _glibc():
        library.mallopt(M_TRIM_THRESHOLD, 1 << 30)
        library.mallopt(M_MMAP_THRESHOLD, 1 << 28)  # An embedding's gradient must be below this.


class Trimmer:
    """Returns free memory to the system. Call it after each batch of a loop that keeps results.

    The small results end up between the large blocks that a batch frees, and glibc then often
    cannot reuse the blocks. Without this, the process would grow with every batch.
    """

    def __init__(self) -> None:
        #: The resident size in bytes at the first call, or at the first call after a trim.
        self.baseline: int | None = None

    def __call__(self) -> None:
        resident = psutil.Process().memory_info().rss
        if self.baseline is None:
            self.baseline = resident
        elif resident > self.baseline + SLACK and (library := _glibc()):
            library.malloc_trim(0)
            self.baseline = None
