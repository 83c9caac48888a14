"""What changed between two profiles. Times are medians over the steps, in ms per token."""

from dataclasses import dataclass

import numpy as np

from ...device import RingmillError
from ...device.tensor import Array
from .analysis import Loss, Section, sections
from .dump import Dump

_ABSENT = np.zeros(1)


@dataclass(frozen=True)
class Change:
    name: str
    before: float
    after: float
    noise: float  # half of each run's interquartile range, added in quadrature

    @classmethod
    def of(cls, name: str, before: Array, after: Array) -> "Change":
        (b1, b2, b3), (a1, a2, a3) = (np.percentile(samples, [25, 50, 75]) for samples in (before, after))
        return cls(name, float(b2), float(a2), float(np.hypot(b3 - b1, a3 - a1) / 2))

    @property
    def ms(self) -> float:
        return self.after - self.before


@dataclass(frozen=True)
class Comparison:
    before: Section
    after: Section
    total: Change
    changes: list[Change]  # of every op and every part outside the kernels, largest first

    @property
    def percent(self) -> float:
        return 100 * self.total.ms / self.total.before

    @property
    def predictions(self) -> list[tuple[Loss, Change]]:
        """The losses that the earlier report put first, each with what became of it."""
        by_name = {change.name: change for change in self.changes}
        return [(loss, by_name[loss.name]) for loss in self.before.losses[:3]]


def compare(before: Dump, after: Dump) -> list[Comparison]:
    earlier, later = ({section.title: section for section in sections(dump)} for dump in (before, after))
    if not earlier.keys() & later.keys():
        raise RingmillError(f"the profiles share no case: one has {list(later)}, and the other {list(earlier)}")
    return [_compare(earlier[title], section) for title, section in later.items() if title in earlier]


def _compare(before: Section, after: Section) -> Comparison:
    old, new = ({op.name: op.samples for op in s.ops} | s.part_samples for s in (before, after))
    changes = [Change.of(n, old.get(n, _ABSENT), new.get(n, _ABSENT)) for n in old | new if n != "device"]
    total = Change.of("end to end", before.samples, after.samples)
    return Comparison(before, after, total, sorted(changes, key=lambda change: -abs(change.ms)))
