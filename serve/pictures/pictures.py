"""Gives running sequences the rows of the tiles that they are about to compute. It runs on the engine's thread.

A tile is encoded only while a running sequence needs it, so one that lies in a cached prefix never is, and a hang-up
ends the work. Each tenant has one tile under way, and the tenants take turns, a slice of the tower's ops in each step.
"""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

from ...device import RingmillError
from ...device.arrays import Array
from ...device.workload import Timeline, Workload
from ..errors import EngineError
from ..runner.lane import Lane
from ..sequence import Sequence, Span
from ..tasks.task import Task
from .eyes import Eyes, Inputs
from .tile_cache import TileCache

_PATIENCE = 0.003  # seconds that an idle engine waits for a tile's inputs, before it looks for new requests


@dataclass(eq=False)
class _Job:
    key: Hashable
    span: Span
    salt: bytes
    prepared: Future[Array | Inputs]
    began: int = field(default_factory=time.monotonic_ns)
    spent: int = 0  # on its inputs, and in its slices
    lane: Lane | None = None


class Pictures:
    def __init__(self, eyes: Eyes, cache_bytes: int, prefix_cache: bool, ahead: int, step_ms: int) -> None:
        """Tiles are made for up to `ahead` tokens beyond what a sequence has computed."""
        self._eyes, self._cache, self._prefix_cache = eyes, TileCache(cache_bytes), prefix_cache
        self._ahead, self._step_ns = ahead, step_ms * 1e6 or math.inf
        self._jobs: dict[str, _Job] = {}  # by tenant, in the order of their turns
        self._wanting: dict[Hashable, list[tuple[Task, Span]]] = {}  # by tile
        self._active = False  # there may be jobs or patches to drop

    def supply(self, running: list[Sequence], task_of: Mapping[Sequence, Task]) -> bool:
        """Hand out the rows that are at hand, and start on others. Returns whether any are missing."""
        if not (seeing := [each for each in running if each.spans and (each.features or each.awaits_pictures)]):
            self._drop_all()
            return False
        self._active, self._wanting = True, {}
        firsts: dict[str, tuple[Sequence, Span]] = {}
        for sequence in sorted(seeing, key=lambda each: each.rank):
            for span in self._hand_out(sequence):
                self._wanting.setdefault(self._key(sequence, span), []).append((task_of[sequence], span))
                firsts.setdefault(sequence.tenant, (sequence, span))
        for tenant in [tenant for tenant, job in self._jobs.items() if job.key not in self._wanting]:
            self._jobs.pop(tenant).prepared.cancel()
        for tenant, (sequence, span) in firsts.items():
            key = self._key(sequence, span)
            if tenant not in self._jobs and all(job.key != key for job in self._jobs.values()):
                self._jobs[tenant] = self._start(key, span, sequence.salt)
        return bool(self._wanting)

    def advance(self, times_workers: bool, fail: Callable[[Task, Exception], None]) -> tuple[Workload, Timeline] | None:
        """Give the first tenant that can use it a turn. Returns the slice that ran, if one did."""
        for tenant, job in self._jobs.items():
            if job.prepared.done() and not self._lane_is_taken(job):
                del self._jobs[tenant]
                try:
                    return self._take_turn(tenant, job, times_workers)
                except Exception as error:
                    for task in dict.fromkeys(task for task, _ in self._wanting[job.key]):
                        fail(task, _explained(error))
                    return None
        return None

    def wait(self) -> None:
        """When a step has nothing else to do."""
        if self._jobs and not any(job.prepared.done() for job in self._jobs.values()):
            wait([job.prepared for job in self._jobs.values()], _PATIENCE, FIRST_COMPLETED)

    def close(self) -> None:
        self._drop_all()
        self._eyes.close()
        self._cache = TileCache(0)

    def _key(self, sequence: Sequence, span: Span) -> Hashable:
        """Without the prefix cache, only the answers of one request share a tile."""
        return sequence.salt, span.key, None if self._prefix_cache else sequence.request

    def _hand_out(self, sequence: Sequence) -> Iterator[Span]:
        """Yields the spans that are still missing. A sequence holds its rows, so the cache cannot take them back."""
        held, sequence.features = sequence.features, {}
        for span in sequence.spans_in(sequence.computed, sequence.computed + self._ahead):
            rows = held[span.start] if span.start in held else self._cache.get(self._key(sequence, span))
            if rows is None:
                yield span
            else:
                sequence.features[span.start] = rows

    def _start(self, key: Hashable, span: Span, salt: bytes) -> _Job:
        job = _Job(key, span, salt, self._eyes.prepare(span, salt))

        def note_time(_: object) -> None:
            job.spent += time.monotonic_ns() - job.began

        job.prepared.add_done_callback(note_time)
        return job

    def _lane_is_taken(self, job: _Job) -> bool:
        if job.lane or job.prepared.exception() or not isinstance(inputs := job.prepared.result(), Inputs):
            return False
        others = (other.prepared.result() for other in self._jobs.values() if other.lane)
        return any(isinstance(other, Inputs) and other.bucket == inputs.bucket for other in others)

    def _take_turn(self, tenant: str, job: _Job, times_workers: bool) -> tuple[Workload, Timeline] | None:
        began, prepared, tile = time.monotonic_ns(), job.prepared.result(), job.span.tile
        if not isinstance(prepared, Inputs):
            self._finish(job, prepared)
            return None
        if not job.lane:
            job.lane = self._eyes.lane_for(prepared)
            job.lane.begin(tile.rows * tile.columns, *prepared.arrays)
        self._eyes.time_workers(times_workers)
        ran = job.lane.advance(self._step_ns)
        job.spent += time.monotonic_ns() - began
        if job.lane.finished:
            self._finish(job, job.lane.workload.outputs[0][: tile.tokens].numpy())
        else:
            self._jobs[tenant] = job
        return ran

    def _finish(self, job: _Job, rows: Array) -> None:
        self._cache.put(job.key, rows)
        self._eyes.save(job.span, job.salt, rows)
        for task, span in self._wanting[job.key]:
            task.sequence.features[span.start] = rows
        for task in {task for task, _ in self._wanting[job.key]}:
            task.stopwatch.encoded_picture(job.began, job.spent)

    def _drop_all(self) -> None:
        if self._active:
            for job in self._jobs.values():
                job.prepared.cancel()
            self._jobs, self._wanting, self._active = {}, {}, False
            self._eyes.forget_patches()


def _explained(error: Exception) -> Exception:
    """Our own errors are written for the client to read. The loop passes on only the type of any other."""
    return EngineError(f"a picture could not be encoded: {error}") if isinstance(error, RingmillError) else error
