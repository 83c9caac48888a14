"""What changed between two profiles. Times are medians over the steps, in ms per token."""

from dataclasses import dataclass

import numpy as np

from ....device import RingmillError
from ....device.arrays import Array
from .analysis import Loss, Section, sections
from .dump import Dump

_FEWEST_STEPS = 3  # to say anything about noise
_ABSENT = np.zeros(_FEWEST_STEPS)


@dataclass(frozen=True)
class Change:
    name: str
    before: float
    after: float
    noise: float | None  # half of each run's interquartile range, added in quadrature

    @classmethod
    def of(cls, name: str, before: Array, after: Array) -> "Change":
        (b1, b2, b3), (a1, a2, a3) = (np.percentile(samples, [25, 50, 75]) for samples in (before, after))
        noise = float(np.hypot(b3 - b1, a3 - a1) / 2) if min(len(before), len(after)) >= _FEWEST_STEPS else None
        return cls(name, float(b2), float(a2), noise)

    @property
    def is_noise(self) -> bool:
        return self.noise is not None and abs(self.ms) <= self.noise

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
    def predictions(self) -> list[tuple[Loss, float]]:
        """The losses that the earlier report put first, each with the ms gained on it. Like a loss, that is a mean."""
        return [
            (loss, self.before.mean_of(loss.name) - self.after.mean_of(loss.name)) for loss in self.before.losses[:3]
        ]


def judged(comparisons: list[Comparison]) -> list[Comparison]:
    """The comparisons to judge by: those of decode if there are any, since a prefill is often a single step."""
    return [comparison for comparison in comparisons if comparison.after.decode] or comparisons


def largest_change(comparisons: list[Comparison]) -> tuple[Comparison, Change] | None:
    """The change that is the largest share of its case's token time, among those that noise does not explain."""
    found = [(c, change) for c in judged(comparisons) for change in c.changes if change.ms and not change.is_noise]
    return max(found, key=lambda pair: abs(pair[1].ms) / pair[0].total.before, default=None)


def unpaired(before: Dump, after: Dump) -> list[str]:
    earlier, later = ({step.title for step in dump.steps} for dump in (before, after))
    return sorted(earlier ^ later)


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
