"""Copies KV pages and pictures' rows to and from the disk, on threads of its own. No step ever waits for it."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from queue import Empty, SimpleQueue
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ...device.arrays import Array
from ...device.store.entry import key_of
from ...device.store.pages import PageFiles
from ..sequence import Sequence
from .page_tables import PageTables
from .pages import PagePool

_READERS = 2
_REFRESH_SECONDS = 1.0  # how soon another process's pages are seen


class _Full(NamedTuple):
    key: bytes
    page: int
    pool: PagePool
    generation: int
    used: int


class _Tile(NamedTuple):
    key: bytes
    data: Array


class KvDisk:
    def __init__(self, files: PageFiles, namespace: bytes, arrays: list[Array], most_tile_bytes: int = 0) -> None:
        """`namespace` stands for all that decides a page's bytes, but for its tokens. The arrays are the pool's."""
        self._files, self._namespace, self._most_tile_bytes = files, namespace, most_tile_bytes
        self._arrays = [array.reshape(len(array), -1).view(np.uint8) for array in arrays]  # [pages, bytes]
        *self._starts, self.page_bytes = accumulate((array.shape[1] for array in self._arrays), initial=0)
        self._offered: WeakKeyDictionary[Sequence, tuple[bool, int, int]] = WeakKeyDictionary()
        self._queue: SimpleQueue[_Full | _Tile | None] = SimpleQueue()
        self._readers = ThreadPoolExecutor(_READERS, "ringmill-kv-reader")
        self._writer = threading.Thread(target=self._write_pages, name="ringmill-kv-writer", daemon=True)
        self._writer.start()

    def __contains__(self, key: object) -> bool:
        return key_of(self._namespace, key) in self._files

    def read(self, key: bytes, page: int) -> Future[bool]:
        return self._readers.submit(self._read, key, page)

    def save(self, tables: PageTables, sequence: Sequence) -> None:
        """After a step: queue the pages that the sequence has filled, unless they have been queued."""
        long, done, began = self._offered.get(sequence) or (sequence.long, 0, time.time_ns())
        if long != sequence.long:  # it is being computed again, under other keys
            done, began = 0, time.time_ns()
        if (full := tables.entries_for(sequence.computed)) <= done:
            return
        self._offered[sequence] = sequence.long, full, began
        for at in range(done, full):
            if (page := sequence.pages[at]) >= 0:
                # Each page counts as a little older than the one before it, which it is useless without.
                used, pool = began - 1000 * at, tables.pool
                self._queue.put(_Full(tables.key_at(sequence, at), page, pool, pool.generation(page), used))

    def save_snapshot(self, tables: PageTables, sequence: Sequence, position: int, pages: dict[bytes, int]) -> None:
        """Queue a state's pages. They count as a little older than the page that ends at its position."""
        *_, began = self._offered.get(sequence) or (time.time_ns(),)
        used, pool = began - 1000 * tables.entries_for(position) + 500, tables.pool
        for key, page in pages.items():
            self._queue.put(_Full(key, page, pool, pool.generation(page), used))

    def save_tile(self, key: bytes, rows: Array) -> None:
        if rows.nbytes <= self._most_tile_bytes:
            self._queue.put(_Tile(key_of(self._namespace, "tile", key), rows.ravel().view(np.uint8)))

    def read_tile(self, key: bytes, into: Array) -> bool:
        """On the caller's thread, which must not be the engine's."""
        name = key_of(self._namespace, "tile", key)
        return name in self._files and self._files.read(name, into.ravel().view(np.uint8))

    def close(self) -> None:
        """Finishes the writes."""
        self._readers.shutdown(cancel_futures=True)
        self._queue.put(None)
        self._writer.join()
        self._arrays = []

    def _read(self, key: bytes, page: int) -> bool:
        if not self._files.read(key_of(self._namespace, key), data := np.empty(self.page_bytes, np.uint8)):
            return False
        for array, start in zip(self._arrays, self._starts, strict=True):
            array[page] = data[start : start + array.shape[1]]
        return True

    def _write_pages(self) -> None:
        data, refreshed = np.empty(self.page_bytes, np.uint8), time.monotonic()
        while True:
            if time.monotonic() - refreshed >= _REFRESH_SECONDS:
                self._files.refresh()
                refreshed = time.monotonic()
            try:
                if (full := self._queue.get(timeout=_REFRESH_SECONDS)) is None:
                    return self._files.refresh()
            except Empty:
                continue
            if isinstance(full, _Tile):
                if not self._files.touch(full.key, now := time.time_ns()):
                    self._files.write(full.key, full.data, now)
            elif not self._files.touch(key := key_of(self._namespace, full.key), full.used):
                np.concatenate([array[full.page] for array in self._arrays], out=data)
                # The page is not held meanwhile. If it has been handed out again, the copy may be of anything.
                if full.pool.generation(full.page) == full.generation:
                    self._files.write(key, data, full.used)
