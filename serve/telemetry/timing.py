"""The time split. docs/timing.md defines each field."""

import operator
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...device.workload import Timeline, Workload
from ..results import Timings

PARTS = ("device", "dispatch", "readback", "host", "draft", "disk", "wait", "picture")  # StepTime's measured fields
OPTIONAL_PARTS = ("draft", "disk", "wait", "picture")  # shown only where they took time


class StepTime(NamedTuple):
    """Clock readings of one step, in nanoseconds. Every part is measured; none is a remainder."""

    began: int
    ended: int
    device: int
    dispatch: int
    readback: int
    host: int
    collective: int = 0  # a part of `device`
    draft: int = 0  # all that a draft model took: its inputs, its kernels and their results
    disk: int = 0  # waiting for experts, which `device` leaves out
    returned: int = 0  # when the replay came back to Python, and the readback began
    wait: int = 0  # for other models' steps, just before it began
    picture: int = 0  # encoding pictures since the last step, and waiting for that with nothing else to run

    def since_it_began(self) -> "StepTime":
        """Without the host, draft, picture and waiting time that it took over from before it began."""
        rest = self.ended - self.began - self.device - self.dispatch - self.readback - self.disk
        draft = min(self.draft, rest)
        picture = min(self.picture, rest - draft)
        return self._replace(host=rest - draft - picture, draft=draft, wait=0, picture=picture)


class StepClock:
    """Bills each step's time to the parts of the split. Call the methods in order, once in each step.

    Each part is a sum of intervals that no other part has, so none can be negative.
    """

    def __init__(self) -> None:
        self._began = self._returned = self._read = 0
        self._host = self._draft = self._wait = self._picture = 0  # so far, for the next step that runs
        self._billed = 0  # the time up to which those two have been counted

    def waited(self, ns: int) -> None:
        self._wait += ns

    def begin(self) -> None:
        self._began = self._billed = time.monotonic_ns()

    @contextmanager
    def drafting(self) -> Iterator[None]:
        self._host += self._lap()
        yield
        self._draft += self._lap()

    @contextmanager
    def picturing(self) -> Iterator[None]:
        self._host += self._lap()
        yield
        self._picture += self._lap()

    def replay_returned(self) -> None:
        """Since the last kernel, this thread has waited for the GIL. That is host time."""
        self._returned = time.monotonic_ns()

    def results_read(self) -> None:
        self._read = time.monotonic_ns()

    def tokens_made(self, workload: Workload, timeline: Timeline) -> StepTime:
        ended, draft, disk = time.monotonic_ns(), self._draft, workload.disk_ns(timeline)
        before, after = timeline.submitted - self._billed, self._returned - timeline.finished + ended - self._read
        host = self._host + before + after
        parts = timeline.device_ns - disk, timeline.dispatch_ns, self._read - self._returned, host
        wait, self._host, self._draft, self._wait, self._billed = self._wait, 0, 0, 0, ended
        collective, picture, self._picture = workload.collective_ns(timeline), self._picture, 0
        return StepTime(self._began, ended, *parts, collective, draft, disk, self._returned, wait, picture)

    def carry(self) -> None:
        """Bill to the next step the work that followed `tokens_made`, or a step that only waited for host work."""
        self._host += self._lap()

    def idle(self) -> None:
        """The step had nothing to run, so the time that it took delayed no token."""
        self._host = self._draft = self._wait = self._picture = 0

    def _lap(self) -> int:
        last, self._billed = self._billed, time.monotonic_ns()
        return self._billed - last


class Stopwatch:
    """Adds up the steps that one answer took part in. A step shared with other answers counts in full."""

    def __init__(self) -> None:
        self._arrived, self._load_ms = time.monotonic_ns(), 0.0
        self.continuous = False  # each step's last delta gets the timings so far
        self._scheduled: int | None = None
        self._prefilled = self._picture = 0
        self._first: int | None = None
        self.gap = 0.0  # per token of the latest step
        self._tokens = 0.0
        self._last = self._longest_gap = self.drafted = self.accepted = self._steps = 0
        # The sums of StepTime's fields. Steps that compute tokens again count once the next token has come.
        self._spent = self._counted = [0] * len(StepTime._fields)

    def waited_for_load(self, ns: int) -> None:
        """The request arrived that much earlier."""
        self._arrived, self._load_ms = self._arrived - ns, ns / 1e6

    def encoded_picture(self, began: int, ns: int) -> None:
        """A tile that it needed is ready. That may have been begun for another answer, before this one arrived."""
        if self._first is None:
            self._scheduled = self._scheduled or max(began, self._arrived)
            self._picture += ns

    def record(self, step: StepTime, computed: int, tokens: float) -> None:
        """Note a step that computed some of this user's rows and made `tokens` new ones."""
        if self._first is None:
            self._scheduled = self._scheduled or step.began
            self._prefilled += computed
            if tokens:
                self._first = self._last = step.ended
            return
        self._spent = [*map(operator.add, self._spent, step)]
        if tokens:
            self._tokens, self._steps, self._counted = self._tokens + tokens, self._steps + 1, self._spent
            self._longest_gap = max(self._longest_gap, step.ended - self._last)
            self.gap, self._last = (step.ended - self._last) / tokens, step.ended

    def timings(self) -> Timings:
        if self._scheduled is None:
            return Timings()
        fields = {"queue_ms": max(self._scheduled - self._arrived, 0) / 1e6}
        if self._first is not None:
            fields["ttft_ms"] = (self._first - self._arrived) / 1e6
            fields["picture_ms"] = min(self._picture, self._first - self._scheduled) / 1e6
            fields["prefill_tps"] = self._prefilled * 1e9 / (self._first - self._scheduled)
            if self._steps:
                fields |= self._per_token(self._last - self._first) | {"tokens_per_step": self._tokens / self._steps}
        if self.drafted:
            fields["draft_acceptance"] = self.accepted / self.drafted
        return Timings(**fields, draft_tokens=self.drafted, load_ms=self._load_ms)

    def _per_token(self, elapsed: int) -> dict[str, float]:
        spent = StepTime(*self._counted)
        totals = {part: getattr(spent, part) for part in PARTS}
        totals["wait"] += totals.pop("picture")  # `picture_ms` is for the answer's own, before its first token
        totals |= {"e2e": elapsed, "other": elapsed - sum(totals.values()), "collective": spent.collective}
        ms = {f"{name}_ms": total / self._tokens / 1e6 for name, total in totals.items()}
        return ms | {
            "e2e_tsu": 1000 / ms["e2e_ms"],
            "device_tsu": 1000 / ms["device_ms"],
            "max_gap_ms": self._longest_gap / 1e6,
            "zero_dispatch_speedup": ms["e2e_ms"] / (ms["e2e_ms"] - ms["dispatch_ms"]),
        }


class InputStopwatch(Stopwatch):
    """For an input to embed, which makes no tokens. Its per-token figures are for the tokens that it computed."""

    def record(self, step: StepTime, computed: int, tokens: float) -> None:
        if self._scheduled is None:
            self._scheduled, step = step.began, step.since_it_began()
        self._longest_gap = max(self._longest_gap, step.ended - (self._last or step.began))
        self._tokens, self._last = self._tokens + computed, step.ended
        self._counted = [*map(operator.add, self._counted, step)]

    def timings(self) -> Timings:
        if self._scheduled is None:
            return Timings()
        fields = self._per_token(self._last - self._scheduled)
        fields |= {"queue_ms": max(self._scheduled - self._arrived, 0) / 1e6, "prefill_tps": fields["e2e_tsu"]}
        return Timings(**fields, ttft_ms=(self._last - self._arrived) / 1e6, draft_tokens=0, load_ms=self._load_ms)
