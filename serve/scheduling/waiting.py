"""The sequences that wait for a slot in the batch."""

from bisect import insort
from collections import Counter
from collections.abc import Collection, Hashable
from itertools import count

from ..sequence import Sequence


class Shares:
    """How many of the running sequences each request and each tenant has."""

    def __init__(self, running: list[Sequence]) -> None:
        self.requests = Counter(each.request for each in running)
        self.tenants = Counter(each.tenant for each in running)


class WaitQueue:
    """A line for each request, in order of arrival."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, list[Sequence]] = {}
        self._count, self._admissions = 0, count()
        self._served: dict[str, int] = {}  # each tenant's latest admission

    def __len__(self) -> int:
        return self._count

    def add(self, sequence: Sequence) -> None:
        insort(self._lines.setdefault(sequence.request, []), sequence, key=lambda each: each.rank)
        self._count += 1

    def discard(self, sequence: Sequence) -> None:
        if sequence in (line := self._lines.get(sequence.request, [])):
            line.remove(sequence)
            self._count -= 1
            if not line:
                del self._lines[sequence.request]

    def admitted(self, sequence: Sequence) -> None:
        self.discard(sequence)
        self._served[sequence.tenant] = next(self._admissions)

    def next(self, running: Shares, skipped: Collection[Hashable]) -> Sequence | None:
        """From the tenant that has the fewest sequences `running`, or else was served longest ago. Among its own, by
        priority, then from the request that has the fewest running, then by arrival."""

        def place(each: Sequence) -> tuple[object, ...]:
            tenant = running.tenants[each.tenant], self._served.get(each.tenant, -1), each.tenant
            return *tenant, each.priority, running.requests[each.request], each.arrival

        return min(
            (line[0] for request, line in self._lines.items() if request not in skipped), key=place, default=None
        )
