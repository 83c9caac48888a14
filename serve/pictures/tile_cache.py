"""The rows of the tiles that were used last.

KV pages are cached whole, so a prompt that comes again still computes its last tokens, and those may be a picture's.
"""

from collections import OrderedDict
from collections.abc import Hashable

from ...device.arrays import Array


class TileCache:
    def __init__(self, bound: int) -> None:
        self._bound, self._nbytes = bound, 0
        self._rows: OrderedDict[Hashable, Array] = OrderedDict()  # least recently used first

    def get(self, key: Hashable) -> Array | None:
        if key in self._rows:
            self._rows.move_to_end(key)
        return self._rows.get(key)

    def put(self, key: Hashable, rows: Array) -> None:
        """It must not have the key yet."""
        self._rows[key], self._nbytes = rows, self._nbytes + rows.nbytes
        while self._nbytes > self._bound:
            self._nbytes -= self._rows.popitem(last=False)[1].nbytes
