"""KV pages on disk: one folder for all models, and an entry for each page. A file's time is when it was last used."""

import contextlib
import heapq
import os
import time
from pathlib import Path

from ..arrays import Array, round_up
from .entry import DISK_PAGE, EntryReader, file_bytes, path_of
from .folder import Store, delete, named, statuses, sweep


class PageFiles:
    """Any thread may look a page up, which touches no disk, or read one. A single thread does all the rest."""

    def __init__(self, store: Store, bound: int) -> None:
        self._store, self._bound, self._folder = store, bound, store.folder("kv")
        self._sizes: dict[bytes, int] = {}
        self._total = 0
        self._oldest: list[tuple[int, bytes]] = []  # a heap; a page may have been used again since its time here
        self._bad: set[bytes] = set()
        self._seen: int | None = None  # the folder's own time, when the index last matched it
        self.refresh()

    def __contains__(self, key: bytes) -> bool:
        return key in self._sizes and key not in self._bad

    def read(self, key: bytes, into: Array) -> bool:
        assert self._folder
        try:
            with EntryReader(self._folder, key) as reader:
                reader.read(0, into)
        except OSError as error:
            self._bad.add(key)
            self._store.cannot_read(path_of(self._folder, key), error)
            return False
        return True

    def touch(self, key: bytes, used: int) -> bool:
        """Whether the page is there."""
        if self._folder and key in self:
            with contextlib.suppress(OSError):
                os.utime(path_of(self._folder, key), ns=(used, used), follow_symlinks=False)
                return True
        return False

    def write(self, key: bytes, page: Array, used: int) -> None:
        if not self._folder:
            return
        if not os.path.isdir(self._folder):  # someone has cleared the cache by hand
            self._store.folder("kv")
        current = self._seen == self._folder_time()
        self._forget(key)
        size = file_bytes([len(page)])
        if self._evict(size, used) and self._store.write(self._folder, key, [page]):
            self._bad.discard(key)
            self._note(key, size, used)
            self.touch(key, used)
        self._seen = self._folder_time() if current else None

    def refresh(self) -> None:
        """Take in what other processes have written and deleted."""
        if not self._folder or self._seen == (now := self._folder_time()):
            return
        self._seen = now
        sweep(self._folder)
        present = {bytes.fromhex(name[:32]): name for name in named(self._folder)}
        for key in self._sizes.keys() - present.keys():
            self._forget(key)
        for name, status in statuses(self._folder, [present[key] for key in present.keys() - self._sizes.keys()]):
            self._note(key := bytes.fromhex(name[:32]), status.st_size, used := min(status.st_mtime_ns, time.time_ns()))
            if used < status.st_mtime_ns:  # the clock has been set back, and the page would never be evicted
                self.touch(key, used)
        self._evict(0, None)

    def _evict(self, room: int, before: int | None) -> bool:
        """Make room, at the cost only of pages that were last used before then."""
        assert self._folder
        while self._total + room > self._bound:
            if not self._oldest or (before is not None and self._oldest[0][0] > before):
                return False
            used, key = heapq.heappop(self._oldest)
            path = path_of(self._folder, key)
            latest = next((status.st_mtime_ns for _, status in statuses(self._folder, [path.name])), used)
            if latest > used:
                heapq.heappush(self._oldest, (latest, key))
            else:
                self._forget(key)
                delete(path)
        return True

    def _note(self, key: bytes, size: int, used: int) -> None:
        size = round_up(size, DISK_PAGE)
        self._sizes[key], self._total = size, self._total + size
        heapq.heappush(self._oldest, (used, key))

    def _forget(self, key: bytes) -> None:
        self._total -= self._sizes.pop(key, 0)

    def _folder_time(self) -> int:
        assert self._folder
        return next((status.st_mtime_ns for _, status in statuses(self._folder, ["."])), 0)


def stored_pages(root: Path) -> dict[Path, os.stat_result]:
    folder = root / "kv"
    return {folder / name: status for name, status in statuses(folder, named(folder))}
