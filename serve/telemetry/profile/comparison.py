"""What changed between two profiles. Times are medians over the steps, in ms per token."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ....device import RingmillError
from ....device.arrays import Array
from .analysis import LOST_CPU, Loss, Section, sections
from .dump import Dump

_FEWEST_STEPS = 3  # to say anything about noise
_UNSTATED = {"kv_cache": "f16", "draft": None, "weight_memory": None}  # what a dump from before these settings had
_DERIVED = ("weight_bytes", "expert_memory")
_LOST_SHARE = 0.05  # runs whose lost CPU time differs by less were disturbed alike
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
    def is_clear(self) -> bool:
        return self.noise is not None and not self.is_noise

    @property
    def noise_text(self) -> str:
        return "unknown" if self.noise is None else f"{self.noise:.3f}"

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
    def largest(self) -> Change | None:
        """Of the changes that noise does not explain. If the token has moved, it is one that moved the same way."""
        # A worker tends to lose its core in the longest kernel, which then looks as if it alone had got slower.
        earlier, later = (run.lost.total if run.lost else 0.0 for run in (self.before, self.after))
        lost = Change(LOST_CPU, earlier * self.total.before, later * self.total.after, None)
        if self.warnings and abs(later - earlier) >= _LOST_SHARE and self.total.ms and lost.ms / self.total.ms >= 0.5:
            return lost
        found = [change for change in self.changes if change.ms and not change.is_noise]
        return next((change for change in found if self.total.is_noise or change.ms * self.total.ms > 0), None)

    @property
    def warnings(self) -> list[str]:
        runs = {"Before": self.before, "After": self.after}
        return [f"{name}: {section.warning}" for name, section in runs.items() if section.warning]

    @property
    def predictions(self) -> list[tuple[Loss, float]]:
        """The losses that the earlier report put first, each with the ms gained on it. Like a loss, that is a mean."""
        losses = [loss for loss in self.before.losses[:3] if loss.name != LOST_CPU]
        return [(loss, self.before.mean_of(loss.name) - self.after.mean_of(loss.name)) for loss in losses]


def judged(comparisons: list[Comparison]) -> list[Comparison]:
    """The comparisons to judge by: those of decode if there are any, since a prefill is often a single step."""
    return [comparison for comparison in comparisons if comparison.after.decode] or comparisons


def headline(before: Dump, after: Dump, comparisons: list[Comparison]) -> list[str]:
    """How each case's token changed, what was set differently, and then the op or part that did most of it."""
    lines, cases = [], judged(comparisons)
    for c in cases:
        verdict = "within the noise" if c.total.is_noise or not c.total.ms else "slower" if c.total.ms > 0 else "faster"
        lines.append(
            f"{c.total.ms:+.3f} ms per token ({c.percent:+.1f}%, {verdict}), "
            f"from {c.total.before:.3f} to {c.total.after:.3f}, in {c.after.title}"
        )
    changed = (f"{name} {_shown(a)} -> {_shown(b)}" for name, (a, b) in differences(before, after).items())
    lines.append(f"Settings that differ: {'; '.join(changed) or 'none'}")
    found = [(c, c.largest) for c in cases if c.largest]
    warnings = [f"WARNING for {c.after.title}. {warning}" for c in cases for warning in c.warnings]
    if not found:
        return [*lines, "No op or part stands out from the noise", *warnings]
    c, top = max(found, key=lambda pair: (not pair[0].total.is_noise, abs(pair[1].ms) / pair[0].total.before))
    lines.append(f"Largest change: {top.name}, {top.ms:+.3f} ms per token (noise {top.noise_text}) in {c.after.title}")
    return lines + warnings


def differences(before: Dump, after: Dump) -> dict[str, tuple[Any, Any]]:
    """In the settings, the machine and the release."""
    old, new = (_UNSTATED | dump.settings | dump.hardware | {"ringmill": dump.release} for dump in (before, after))
    names = [name for name in old | new if name not in _DERIVED and name in old and name in new]
    return {name: (old[name], new[name]) for name in names if old[name] != new[name]}


def _shown(value: object) -> str:
    return "default" if value is None else str(value)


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
