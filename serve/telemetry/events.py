"""What the engine tells its listeners."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ...device.workload import ExpertCounts, Timeline, Workload
from ..results import Delta
from ..sequence import Sequence
from .timing import StepTime, Stopwatch

log = logging.getLogger("ringmill")


@dataclass(slots=True)
class AnswerStep:
    """One answer's part in a step."""

    sequence: Sequence
    prompt_length: int
    stopwatch: Stopwatch
    rows: int
    decoding: bool  # none of its rows were the prompt's, or were computed again
    drafted: int  # of its rows
    deltas: list[Delta]
    generated: int = 0  # tokens, this step's included
    error: Exception | None = None  # it ends this answer's request, and no other

    @property
    def accepted(self) -> int:
        return max(len(self.deltas) - 1, 0)

    @property
    def ended(self) -> bool:
        return bool(self.error or (self.deltas and self.deltas[-1].finish_reason))


class StepEvent(NamedTuple):
    time: StepTime
    workload: Workload
    timeline: Timeline
    answers: list[AnswerStep]
    preemptions: int
    experts: ExpertCounts | None = None  # if they are read from disk

    @property
    def rows(self) -> int:
        return sum(answer.rows for answer in self.answers)

    @property
    def deltas(self) -> int:
        return sum(len(answer.deltas) for answer in self.answers)

    def bill(self) -> None:
        """Add the step to each answer's stopwatch, and put the timings on the deltas that should carry them."""
        for answer in self.answers:
            watch, deltas = answer.stopwatch, answer.deltas
            watch.record(self.time, answer.rows, sum(len(delta.token_ids) for delta in deltas))
            if answer.drafted:
                watch.drafted, watch.accepted = watch.drafted + answer.drafted, watch.accepted + answer.accepted
            if deltas and (deltas[-1].finish_reason or watch.continuous):
                deltas[-1].timings = watch.timings()


class Load(NamedTuple):
    running: int
    waiting: int
    kv_usage: float  # the fraction of the pages that are held


class Listener:
    """Its methods run on the engine's thread, and their time counts as host time. What they raise is logged."""

    times_workers = False  # it wants each worker's clock readings in the timeline

    def on_step(self, step: StepEvent) -> None:
        pass

    def on_picture(self, workload: Workload, timeline: Timeline) -> None:
        """Some of a vision tower's ops have run. Their time is in the `picture` part of the next step."""

    def on_idle(self) -> None:
        """There was nothing to run."""

    def on_dropped(self, reason: str, answers: int) -> None:
        """Some answers ended without a last delta. The reason is "abort" or "error"."""


class Listeners:
    """Any thread may add or remove one. `current` is replaced and never changed, so a step can keep it."""

    def __init__(self) -> None:
        self.current: tuple[Listener, ...] = ()
        self._lock = threading.Lock()
        self._logged: set[tuple[type, type]] = set()

    def add(self, listener: Listener) -> None:
        with self._lock:
            self.current += (listener,)

    def remove(self, listener: Listener) -> None:
        with self._lock:
            self.current = tuple(other for other in self.current if other is not listener)

    def tell(self, listeners: tuple[Listener, ...], call: Callable[[Listener], None]) -> None:
        """A listener's fault harms nobody else. It may recur in every step, so each kind is logged only once."""
        for listener in listeners:
            try:
                call(listener)
            except KeyboardInterrupt:  # a benchmark runs its steps on the main thread
                raise
            except BaseException as error:
                if (fault := (type(listener), type(error))) not in self._logged:
                    self._logged.add(fault)
                    log.exception("the listener %s failed, so its figures may be incomplete", type(listener).__name__)
