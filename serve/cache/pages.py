"""The pool of KV pages, which is also the prefix cache. Plain bookkeeping: it never touches a device."""

import hashlib
from array import array
from collections import Counter, OrderedDict

from ...ops import PAGE
from ..sequence import Sequence


def salt_key(salt: str | None) -> bytes:
    """Stands before a sequence's first page. It is hashed apart, so that no salt can imitate a page of tokens."""
    return (
        hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=16, person=b"salt").digest() if salt else b""
    )


def page_key(previous: bytes, tokens: list[int]) -> bytes:
    """Names a full page by every token up to its end. The hash is cryptographic: a collision would leak a prompt."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


def prefix_key(sequence: Sequence, page: int) -> bytes:
    """The key of one of a sequence's full pages. It takes in each tile of a picture that has tokens there."""
    keys = sequence.keys
    for new in range(len(keys), page + 1):
        key = page_key(keys[-1] if new else sequence.salt, sequence.tokens[new * PAGE : (new + 1) * PAGE])
        for span in sequence.spans_in(new * PAGE, (new + 1) * PAGE) if sequence.spans else ():
            key = hashlib.blake2b(b"%b%b%d" % (key, span.key, span.start), digest_size=16, person=b"tile").digest()
        keys.append(key)
    return keys[page]


class PagePool:
    """A page is held by one or more sequences, or idle (free, but still findable by its key), or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.frugal = False  # keep no more pages idle than were ever held at once, and leave the rest untouched
        self._most_held = 0
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank: list[int] = []
        self._touched = 0  # pages from here on have never been used, and take no memory yet
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._generations: Counter[int] = Counter()

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def find(self, key: bytes, otherwise: int) -> int:
        return self._by_key.get(key, otherwise)

    def generation(self, page: int) -> int:
        """It changes whenever the page is handed out to be written. Any thread may ask."""
        return self._generations[page]

    def fits(self, cached: list[int], fresh: int) -> bool:
        return fresh + sum(page in self._idle for page in cached) <= self.free

    def acquire(self, cached: list[int], fresh: int) -> list[int] | None:
        """Hold the cached pages and `fresh` more, or nothing if there are too few."""
        if not self.fits(cached, fresh):
            return None
        for page in cached:
            self._idle.pop(page, None)
        pages = [*cached, *(self._take() for _ in range(fresh))]
        self._generations.update(pages[len(cached) :])
        for page in pages:
            self._holders[page] = self._holders.get(page, 0) + 1
        self._most_held = max(self._most_held, len(self._holders))
        return pages

    def publish(self, page: int, key: bytes) -> None:
        self.forget([key])  # the new copy will outlast an idle one
        if key not in self._by_key:
            self._by_key[key], self._keys[page] = page, key

    def touch(self, keys: list[bytes]) -> None:
        """Count these as just used."""
        for key in reversed(keys):
            if (page := self._by_key.get(key, -1)) in self._idle:
                self._idle.move_to_end(page)

    def forget(self, keys: list[bytes]) -> None:
        """Make blank those that are idle."""
        for key in keys:
            if (page := self._by_key.get(key, -1)) in self._idle:
                del self._idle[page], self._keys[page], self._by_key[key]
                self._blank.append(page)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix outlives its continuations, which are useless without it
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self._touched < self.size and not (self.frugal and len(self._idle) > self._most_held):
            self._touched += 1
            return self._touched - 1
        page, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(page)]
        return page
