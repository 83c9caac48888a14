"""Memory for the kernels: aligned, with room to read past the end, and on huge pages where that pays."""

import contextlib
import mmap

import numpy as np

from ..arrays import Array, round_up
from ..base import ALIGNMENT
from ..errors import RingmillError
from ..host.numa import HUGE_PAGE

SLACK = 128  # kernels read whole panels, also where a row ends inside one
_HEAP_BYTES = 256 << 20


def allocate(nbytes: int) -> Array:
    """Zeroed bytes. Large blocks are backed by memory as they are first written; small ones reuse the heap's."""
    huge = nbytes >= HUGE_PAGE
    alignment = HUGE_PAGE if huge else ALIGNMENT
    size = nbytes + SLACK + alignment
    block = np.frombuffer(_map(size), np.uint8) if huge else np.zeros(size, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + nbytes]


def _map(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise RingmillError(f"could not allocate {size / 2**30:.1f} GiB: {error}") from None
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class WeightHeap:
    """Lays matrices end to end on huge pages. Decode streams them all, and would miss the TLB every 4 KiB otherwise."""

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)
        self._before = self._free  # what was free before the latest take

    def take(self, nbytes: int) -> Array:
        if nbytes > len(self._free):
            self._free = allocate(max(nbytes, _HEAP_BYTES))
        self._before, self._free = self._free, self._free[round_up(nbytes, ALIGNMENT) :]
        return self._before[:nbytes]

    def trim(self, block: Array, nbytes: int) -> Array:
        """Keep the start of a block. If it is the latest one taken, the rest is free again."""
        if block.ctypes.data == self._before.ctypes.data:
            self._free = self._before[round_up(nbytes, ALIGNMENT) :]
        return block[:nbytes]
