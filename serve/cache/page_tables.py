"""Which KV pages each sequence holds. Plain bookkeeping: it never touches a device.

`sequence.pages` has an entry for each page of tokens and each group of layers (models/kv_layout.py), in that order.
A group with a window holds pages only from where its window starts to where the next step may end. Its other
entries are NO_PAGE. Most models have one group and no window, and then the list is simply their pages.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...device.arrays import ceil_div
from ...ops import PAGE
from ..sequence import Chunk, Sequence
from .capacity import Capacity
from .pages import PagePool, prefix_key

NO_PAGE, ON_DISK = -1, -2
_MARGIN = 16  # the next prompt often differs in its last few tokens, as when a template drops `<think>`


class Prefix(NamedTuple):
    """The cached start of a sequence."""

    tokens: int
    table: list[int]
    state: list[int]  # the pages of the snapshot at its end, if the model has recurrent layers


class Place(NamedTuple):
    """An entry of a prefix."""

    key: bytes
    entries: list[int]
    at: int


class Partings(NamedTuple):
    """Where the next prompt is likeliest to part from a sequence. A window or a state has to be kept for that."""

    end: int  # near its prompt's end
    fork: int = 0  # where it parts from the cached sequence that it matches furthest


class PageTables:
    def __init__(self, capacity: Capacity) -> None:
        self.pool, self._step_tokens = PagePool(capacity.pages), capacity.most_rows
        self._windows, self._groups = capacity.windows, len(capacity.windows)
        self._windowed = [(group, window) for group, window in enumerate(capacity.windows) if window]
        self._partings: WeakKeyDictionary[Sequence, Partings] = WeakKeyDictionary()  # they outlive a preemption

    def find(self, sequence: Sequence, most: int, disk: Container[bytes] = ()) -> Prefix:
        """The longest cached prefix, of up to `most` pages, that the sequence can go on from.

        A page that only `disk` has is ON_DISK in it. It also notes the sequence's `Partings`.
        """
        table: list[int] = []
        usable, gaps = 0, [-1] * self._groups  # each group's latest page that is not cached
        for page in range(most):
            for group, window in enumerate(self._windows):
                table.append(self._where(self._key(sequence, page, group), disk))
                if table[-1] == NO_PAGE and not window:
                    return self._visible(sequence, table, usable)
                gaps[group] = page if table[-1] == NO_PAGE else gaps[group]
            if all(gaps[group] < _first_seen((page + 1) * PAGE, window) for group, window in self._windowed):
                usable = page + 1
        return self._visible(sequence, table, usable)

    def on_disk(self, sequence: Sequence, prefix: Prefix) -> list[Place]:
        table = prefix.table
        return [Place(self.key_at(sequence, at), table, at) for at, page in enumerate(table) if page == ON_DISK]

    def will_cache(self, other: Sequence, sequence: Sequence, found: int, most: int) -> bool:
        """Whether `other` is about to cache more than `found` of the sequence's first `most` pages."""
        filling = other.computed < (found + 1) * PAGE <= len(other.tokens)
        return filling and prefix_key(other, found) == prefix_key(sequence, found)

    def tokens_in(self, table: list[int]) -> int:
        return len(table) // self._groups * PAGE

    def entries_for(self, tokens: int) -> int:
        """How many of a table's entries this many tokens fill."""
        return tokens // PAGE * self._groups

    def key_at(self, sequence: Sequence, at: int) -> bytes:
        return self._key(sequence, *divmod(at, self._groups))

    def start(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Give a sequence that holds nothing what `find` found, and pages for its other tokens, or else nothing.

        Each entry that is ON_DISK gets a page to be read into.
        """
        return self._fill(sequence, prefix.table, prefix.tokens, len(sequence.tokens), _held(prefix.table))

    def extend(self, sequence: Sequence, tokens: int) -> bool:
        """Give it the pages that the next step needs on its way to this many tokens, or else nothing."""
        if not self._windowed and tokens <= self.tokens_in(sequence.pages):
            return True
        return self._fill(sequence, sequence.pages, sequence.computed, tokens, [])

    def add_draft(self, sequence: Sequence, count: int) -> int:
        """Give it pages for as many of `count` drafted tokens as the free ones allow. Returns how many that is."""
        known = len(sequence.tokens)
        count = min(count, self.tokens_in(sequence.pages) + self.pool.free // self._groups * PAGE - known)
        return count if count > 0 and self.extend(sequence, known + count) else 0

    def slide(self, sequence: Sequence) -> None:
        """Between steps: give back the pages that have fallen out of their windows. They stay in the prefix cache."""
        moved = False
        for group, window in self._windowed:
            at = (_first_seen(sequence.computed, window) - 1) * self._groups + group
            while at >= 0 and sequence.pages[at] != NO_PAGE:
                self.pool.release([sequence.pages[at]])
                sequence.pages[at], at, moved = NO_PAGE, at - self._groups, True
        for position in self._partings.get(sequence, ()) if moved else ():  # or a long answer would evict these
            for group, window in self._windowed:
                pages = range(_first_seen(position, window), position // PAGE)
                self.pool.touch([self._key(sequence, page, group) for page in pages])

    def truncate(self, sequence: Sequence, tokens: int) -> None:
        """Give back the pages beyond this many tokens."""
        kept = ceil_div(tokens, PAGE) * self._groups
        self.pool.release(_held(sequence.pages[kept:]))
        del sequence.pages[kept:]

    def release(self, sequence: Sequence) -> None:
        """Give back all that it holds."""
        self.truncate(sequence, 0)

    def publish(self, sequence: Sequence, start: int) -> None:
        """Cache the pages that it has filled since position `start`."""
        for at in range(self.entries_for(start), self.entries_for(sequence.computed)):
            self.pool.publish(sequence.pages[at], self.key_at(sequence, at))

    # The next three have work to do only where there are recurrent layers (states.py).

    def begin(self, chunks: Iterable[Chunk]) -> None:
        """These known tokens are about to run."""

    def lend(self, sequence: Sequence, tokens: int) -> bool:
        """Let a draft model run from the last known token up to this length, until `settle`. False if it cannot."""
        return True

    def settle(self, sequence: Sequence) -> None:
        """Its rows have run, and `computed` says how many of them count."""

    def _where(self, key: bytes, disk: Container[bytes]) -> int:
        page = self.pool.find(key, NO_PAGE)
        return ON_DISK if page == NO_PAGE and key in disk else page

    def _missing(self, table: list[int], computed: int, tokens: int, starting: bool = True) -> list[int]:
        groups, pages = self._groups, ceil_div(tokens, PAGE)
        reach = min(pages, ceil_div(computed + self._step_tokens, PAGE))
        missing = [
            at
            for group, window in enumerate(self._windows)
            for page in (range(computed // PAGE, reach) if window else range(len(table) // groups, pages))
            if (at := page * groups + group) >= len(table) or table[at] == NO_PAGE
        ]
        return missing + [at for at, page in enumerate(table) if page == ON_DISK] if starting else missing

    def _fill(self, sequence: Sequence, table: list[int], computed: int, tokens: int, cached: list[int]) -> bool:
        missing = self._missing(table, computed, tokens, starting=not sequence.pages)
        if (acquired := self.pool.acquire(cached, len(missing))) is None:
            return False
        table += [NO_PAGE] * (ceil_div(tokens, PAGE) * self._groups - len(table))
        for at, page in zip(missing, acquired[len(cached) :], strict=True):
            table[at] = page
        sequence.pages, sequence.computed = table, computed
        return True

    def _visible(self, sequence: Sequence, table: list[int], pages: int) -> Prefix:
        end, fork = self._partings.get(sequence) or Partings(near_end(sequence))
        last = next((at for at in reversed(range(len(table))) if table[at] != NO_PAGE), -1)
        self._partings[sequence] = Partings(end, max(fork, (last // self._groups + 1) * PAGE))
        del table[pages * self._groups :]
        for group, window in self._windowed:
            behind = _first_seen(pages * PAGE, window)
            table[group : behind * self._groups : self._groups] = [NO_PAGE] * behind
        return Prefix(pages * PAGE, table, [])

    @staticmethod
    def _key(sequence: Sequence, page: int, group: int) -> bytes:
        return prefix_key(sequence, page) + bytes([group]) + b"long" * sequence.long


def near_end(sequence: Sequence) -> int:
    """The last end of a page that a prompt which goes on from these tokens will have in common with them."""
    return max(len(sequence.tokens) - sequence.withheld - _MARGIN, 0) // PAGE * PAGE


def _first_seen(position: int, window: int) -> int:
    """The first page that the token at this position attends to."""
    return max(position - window + 1, 0) // PAGE


def _held(table: list[int]) -> list[int]:
    return [page for page in table if page >= 0]
