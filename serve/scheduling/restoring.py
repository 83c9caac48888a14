"""Brings KV pages back from disk into the prefix cache, ahead of the sequence that wants them. Plain bookkeeping."""

from collections.abc import Sequence as List
from concurrent.futures import Future, wait
from typing import NamedTuple, Protocol

from .page_tables import ON_DISK, PageTables
from .sequence import Sequence


class PageSource(Protocol):
    def __contains__(self, key: object) -> bool: ...

    def read(self, key: bytes, page: int) -> Future[bool]:
        """Fill the page in the background. The result says whether that worked."""


class _Restore(NamedTuple):
    pages: list[int]  # all that it holds: also those in memory, which the others are useless without
    reads: List[tuple[bytes, int, Future[bool]]]


class Restorer:
    def __init__(self, tables: PageTables, source: PageSource) -> None:
        self._tables, self._source = tables, source
        self._restores: list[_Restore] = []
        self._coming: set[bytes] = set()

    def __len__(self) -> int:
        return len(self._restores)

    def delays(self, sequence: Sequence, most: int, may_start: bool) -> bool:
        """Whether the sequence should wait, because some of its first `most` pages are being read."""
        table = self._tables.find(sequence, most, self._source)
        keys = {at: self._tables.key_at(sequence, at) for at, page in enumerate(table) if page == ON_DISK}
        if not self._coming.isdisjoint(keys.values()):
            return True
        held = [page for page in table if page >= 0]
        if not (keys and may_start and (acquired := self._tables.pool.acquire(held, len(keys)))):
            return False
        reads = []
        for (at, key), page in zip(keys.items(), acquired[len(held) :], strict=True):
            table[at] = page
            reads.append((key, page, self._source.read(key, page)))
        self._restores.append(_Restore([page for page in table if page >= 0], reads))
        self._coming.update(keys.values())
        return True

    def collect(self) -> None:
        """Put the pages that have come into the prefix cache."""
        for restore in [each for each in self._restores if all(read.done() for *_, read in reversed(each.reads))]:
            self._restores.remove(restore)
            for key, page, read in restore.reads:
                self._coming.discard(key)
                if read.result():
                    self._tables.pool.publish(page, key)
            self._tables.pool.release(restore.pages)

    def wait(self, seconds: float) -> None:
        wait([read for *_, read in self._restores[0].reads[-4:]], seconds)
