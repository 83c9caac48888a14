"""The time split. docs/timing.md defines each field."""

from dataclasses import dataclass
from typing import NamedTuple

PARTS = ("device", "dispatch", "readback", "host")  # the measured fields of StepTime


class StepTime(NamedTuple):
    """Clock readings of one step, in nanoseconds. Each part has its own; none is what the others leave."""

    began: int
    ended: int
    device: int
    dispatch: int
    readback: int
    host: int
    collective: int = 0  # a part of `device`


@dataclass(frozen=True)
class Timings:
    """Per-token figures run from the first token to the last, and are None if there is only one."""

    queue_ms: float | None = None
    ttft_ms: float | None = None
    prefill_tps: float | None = None
    e2e_ms: float | None = None
    e2e_tsu: float | None = None
    device_ms: float | None = None
    device_tsu: float | None = None
    dispatch_ms: float | None = None
    readback_ms: float | None = None
    host_ms: float | None = None
    other_ms: float | None = None
    max_gap_ms: float | None = None
    collective_ms: float | None = None
    zero_dispatch_speedup: float | None = None
    draft_tokens: int = 0
    draft_acceptance: float | None = None


class Stopwatch:
    """One user's view of the steps. A step shared with others counts whole."""

    def __init__(self, arrived: int) -> None:
        self._arrived = arrived
        self._scheduled: int | None = None
        self._prefilled = 0
        self._first: int | None = None
        self.gap = 0.0  # per token of the latest step
        self._tokens = 0.0
        self._last = self._longest_gap = self._drafted = self._accepted = 0
        self._device = self._dispatch = self._readback = self._host = self._collective = 0

    def record(self, step: StepTime, computed: int, tokens: float) -> None:
        """Note a step that computed some of this user's rows and made `tokens` new ones."""
        if self._first is None:
            self._scheduled = self._scheduled or step.began
            self._prefilled += computed
            if tokens:
                self._first = self._last = step.ended
        elif tokens:
            self._tokens += tokens
            self._longest_gap = max(self._longest_gap, step.ended - self._last)
            self.gap, self._last = (step.ended - self._last) / tokens, step.ended
            self._device += step.device
            self._dispatch += step.dispatch
            self._readback += step.readback
            self._host += step.host
            self._collective += step.collective

    def record_draft(self, drafted: int, accepted: int) -> None:
        self._drafted += drafted
        self._accepted += accepted

    def timings(self) -> Timings:
        if self._scheduled is None:
            return Timings()
        fields = {"queue_ms": max(self._scheduled - self._arrived, 0) / 1e6}
        if self._first is not None:
            fields["ttft_ms"] = (self._first - self._arrived) / 1e6
            fields["prefill_tps"] = self._prefilled * 1e9 / (self._first - self._scheduled)
            fields |= self._per_token(self._last - self._first) if self._tokens else {}
        if self._drafted:
            fields["draft_acceptance"] = self._accepted / self._drafted
        return Timings(**fields, draft_tokens=self._drafted)

    def _per_token(self, elapsed: int) -> dict[str, float]:
        totals = elapsed, self._device, self._dispatch, self._readback, self._host
        e2e, device, dispatch, readback, host = (total / self._tokens / 1e6 for total in totals)
        return {
            "e2e_ms": e2e,
            "e2e_tsu": 1000 / e2e,
            "device_ms": device,
            "device_tsu": 1000 / device,
            "dispatch_ms": dispatch,
            "readback_ms": readback,
            "host_ms": host,
            "other_ms": e2e - device - dispatch - readback - host,
            "max_gap_ms": self._longest_gap / 1e6,
            "collective_ms": self._collective / self._tokens / 1e6,
            "zero_dispatch_speedup": e2e / (e2e - dispatch),
        }
