"""From a dump to answers: where a token's time went, and what each loss costs. All times are ms per token."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ....device.arrays import Array
from ....device.host.contention import Lost
from ....device.workload import ExpertCounts
from ...sizes import format_size
from ..timing import OPTIONAL_PARTS, PARTS
from .dump import Dump, Kernel, Step

_OUTSIDE_KERNELS = {
    "dispatch": "the gaps between kernels",
    "readback": "bringing results to the host",
    "host": "scheduling, inputs and text on the host",
    "disk": "waiting for experts from disk",
    "picture": "encoding pictures between steps",
    "other": "time between steps that no part accounts for",
}
LOST_CPU = "lost CPU"
TERMS = {
    "of roof": "the time that the machine's memory bandwidth or multiply rate would allow, over the time taken. "
    '"above" means that the op beat the limit as it was measured: a small op finds its data in the cache, and for a '
    "large one the machine was faster than at that measurement.",
    "imbalance": "how unevenly the workers were loaded: 1 - their mean busy time / the busiest one's. "
    "0% is even, and 50% is what one worker alone gives on two threads.",
}
_WITHIN_ROOF = 1.1  # the limits themselves are measured only to about a tenth


@dataclass(frozen=True)
class OpTime:
    """All kernels of one name."""

    name: str
    ms: float
    roof_ms: float | None  # what the machine's limits would allow
    bound: str  # the limit that decides that: memory or multiplies
    samples: Array  # one for each step
    calls: float  # in a step
    gb_per_s: float
    gflops: float
    imbalance: float

    @property
    def of_roof(self) -> str:
        if not (self.roof_ms and self.ms):
            return ""
        share = self.roof_ms / self.ms
        return "above" if share > _WITHIN_ROOF else f"{min(share, 1):.0%}"


@dataclass(frozen=True)
class Loss:
    name: str  # a part of the split, or an op
    what: str
    ms: float
    rate_without: float


class Section:
    """The steps of one case and phase."""

    def __init__(self, dump: Dump, steps: list[Step]) -> None:
        self._dump, self.steps = dump, steps
        self.title, self.decode = steps[0].title, steps[0].phase == "decode"
        self.unit = {"decode": "t/s/u", "picture": "slices/s"}.get(steps[0].phase, "tokens/s")
        self.expert_rows = dump.expert_rows.get(self.title)
        self._tokens = np.array([step.tokens for step in steps])
        totals = {part: np.array([step.parts[part] for step in steps]) for part in PARTS}
        totals = {part: ns for part, ns in totals.items() if part not in OPTIONAL_PARTS or ns.any()}
        e2e = np.array([step.e2e for step in steps])
        totals["other"] = e2e - sum(totals.values())
        self.parts = {part: self._mean(ns) for part, ns in totals.items()}
        self.part_samples = {part: ns / self._tokens / 1e6 for part, ns in totals.items()}
        self.ms, self.samples = self._mean(e2e), e2e / self._tokens / 1e6
        self.experts = ExpertCounts(*np.sum([step.experts for step in steps], axis=0).tolist())
        known = [step for step in steps if step.lost]  # the first release did not record it
        shares = np.average([s.lost or () for s in known], 0, [s.e2e for s in known]).tolist() if known else None
        self.lost = Lost(*shares) if shares else None
        self.warning = self.lost.warning(e2e.sum() / 1e9) if self.lost else ""
        self.rate, self.device_rate = 1000 / self.ms, 1000 / self.parts["device"]

    @cached_property
    def waterfall(self) -> list[tuple[str, float, float]]:
        """Each part, its time, and the rate that is left after it."""
        return list(zip(self.parts, self.parts.values(), 1000 / np.cumsum([*self.parts.values()]), strict=True))

    @property
    def speculation(self) -> str:
        """A sentence on how drafts fared, if there were any."""
        drafted, accepted = sum(step.drafted for step in self.steps), sum(step.accepted for step in self.steps)
        if not (drafted and self.decode):
            return ""
        return (
            f"{accepted / drafted:.0%} of {drafted} drafted tokens accepted; {self._tokens.mean():.2f} tokens per step."
        )

    @property
    def paging(self) -> str:
        """A sentence on the experts, if some were on disk."""
        lookups, hits, nbytes = self.experts
        if not lookups:
            return ""
        return (
            f"{hits / lookups:.0%} of the experts were in memory when needed; "
            f"{format_size(nbytes / self._tokens.sum())} read per token."
        )

    @cached_property
    def ops(self) -> list[OpTime]:
        """Slowest first."""
        groups: dict[str, list[tuple[int, Kernel]]] = defaultdict(list)
        for index, step in enumerate(self.steps):
            for kernel in step.kernels:
                groups[kernel.name].append((index, kernel))
        groups.pop("FetchExperts", None)  # its time is the part called disk
        return sorted((self._op_time(name, group) for name, group in groups.items()), key=lambda op: -op.ms)

    @cached_property
    def losses(self) -> list[Loss]:
        """Time beyond what the machine's bandwidth and multiply rate would need, largest first."""
        running = 1 - self.lost.total if self.lost and self.warning else 1.0  # taken to hit all kernels alike
        found = [(part, what, self.parts.get(part, 0)) for part, what in _OUTSIDE_KERNELS.items()]
        found.append((LOST_CPU, "other work, while the workers were not running", self.parts["device"] * (1 - running)))
        for op in self.ops:
            ms = op.ms * running
            if op.name == "AllGather":
                found.append((op.name, "all-gathers, with their waits for slower members", ms))
            elif op.roof_ms is not None:
                limit = "memory bandwidth" if op.bound == "memory" else "multiply rate"
                what = f"{op.name} running at {op.roof_ms / max(ms, 1e-9):.0%} of the machine's {limit}"
                found.append((op.name, what, ms - op.roof_ms))
        losses = [Loss(name, what, ms, self.rate_after(-ms)) for name, what, ms in found if ms > 0]
        return sorted(losses, key=lambda loss: -loss.ms)

    @cached_property
    def typical_step(self) -> Step:
        return self.steps[int(np.argsort(self.samples)[len(self.steps) // 2])]

    def mean_of(self, name: str) -> float:
        """Of an op or a part."""
        return (self.parts | {op.name: op.ms for op in self.ops}).get(name, 0.0)

    def rate_after(self, change_ms: float) -> float:
        return 1000 / max(self.ms + change_ms, 1e-6)

    def _mean(self, ns: Array) -> float:
        return float(ns.sum() / self._tokens.sum() / 1e6)

    def _op_time(self, name: str, group: list[tuple[int, Kernel]]) -> OpTime:
        fields = [
            (i, k.ns, k.nbytes, k.flops, k.imbalance, self._dump.flops.get(k.multiply) or np.inf) for i, k in group
        ]
        index, ns, nbytes, flops, imbalance, peak = np.array(fields).T
        reading, multiplying = 1e9 * nbytes / (self._dump.bandwidth or np.inf), 1e9 * flops / peak
        total = max(ns.sum(), 1)
        return OpTime(
            name,
            self._mean(ns),
            self._mean(np.maximum(reading, multiplying)) if self._dump.bandwidth else None,
            "memory" if reading.sum() >= multiplying.sum() else "multiplies",
            np.bincount(index.astype(int), ns, len(self.steps)) / self._tokens / 1e6,
            len(group) / len(self.steps),
            nbytes.sum() / total,
            flops.sum() / total,
            imbalance @ ns / total,
        )


def sections(dump: Dump) -> list[Section]:
    """Decode comes first."""
    groups: dict[tuple[str, str], list[Step]] = defaultdict(list)
    for step in dump.steps:
        groups[step.case, step.phase].append(step)
    return sorted((Section(dump, steps) for steps in groups.values()), key=lambda section: not section.decode)


def describe(dump: Dump) -> str:
    settings = {name: dump.settings.get(name) for name in ("model", "weights", "device", "threads", "trace")}
    traced = "traced" if settings["trace"] else "untraced"
    text = "{model}, {weights} weights, {device}, {threads} threads, ".format(**settings) + traced
    text += f", a {kv_cache} KV cache" if (kv_cache := dump.settings.get("kv_cache", "f16")) != "f16" else ""
    text += f", drafted by {dump.settings['draft']}" if dump.settings.get("draft") else ""
    text += f"; {dump.hardware.get('processor')}" + (f", {dump.bandwidth / 1e9:.1f} GB/s" if dump.bandwidth else "")
    return text + ("; the recording stopped early" if dump.truncated else "")
