"""Which replica should take a request: the one that its conversation went to last, unless that is much busier."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping

MOST_CONVERSATIONS = 100_000
_SPARE_REQUESTS = 4  # a few more rows in a step cost less than computing a conversation again


class Homes:
    def __init__(self) -> None:
        self._homes: OrderedDict[str, str] = OrderedDict()  # replicas by key, the least recently used first

    def rank(self, key: str, loads: Mapping[str, int]) -> list[str]:
        """The replicas in `loads`, which counts their open requests, with the best first."""
        ranked = sorted(loads, key=lambda name: (loads[name], hashlib.blake2b(f"{key} {name}".encode()).digest()))
        home = self._homes.pop(key, "")
        if home in loads and loads[home] <= 1.5 * loads[ranked[0]] + _SPARE_REQUESTS:
            ranked.sort(key=lambda name: name != home)
        if key:
            self._homes[key] = ranked[0]
            if len(self._homes) > MOST_CONVERSATIONS:
                self._homes.popitem(last=False)
        return ranked
