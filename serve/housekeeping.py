"""Keeps a long-running server's pauses short and its memory flat."""

import ctypes
import gc
import sys

TIDY_SECONDS = 5
_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def shorten_pauses() -> None:
    """A step needs the GIL several times, and waits for it while another thread prepares or writes a large request."""
    sys.setswitchinterval(0.0005)
    gc.collect()
    gc.freeze()  # what has been imported stays for good, so collections need not walk it. Models come later, and may go


def bound_heaps() -> None:
    """Once glibc has seen large blocks, it lets each thread's heap keep up to 64 MiB that is free."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2 << 20)


def release_memory() -> None:
    """A refused request's body stays in its traceback's cycles until a full collection, which counts objects and not
    bytes."""
    gc.collect()
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
