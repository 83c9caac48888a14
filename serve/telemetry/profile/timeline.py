"""trace.json: Chrome's trace format, with a lane for the host, one for the kernels, and one for each worker."""

from collections.abc import Iterator, Sequence
from typing import Any

from .kernels import GAP_NS, KERNEL_NS, START_NS
from .recorder import Recorded

_HOST, _KERNELS, _FIRST_WORKER = 1, 2, 3


def lane_events(workers: int) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "ringmill"}}
    for lane, name in enumerate(["host", "kernels", *(f"worker {worker}" for worker in range(workers))], _HOST):
        yield {"ph": "M", "name": "thread_name", "pid": 1, "tid": lane, "args": {"name": name}}


def step_events(number: int, step: Recorded, rows: Sequence[dict[str, Any]], origin: int) -> Iterator[dict[str, Any]]:
    time, timeline = step.time, step.timeline
    edges = (
        time.ended - step.e2e_ns,
        time.began,
        min(time.began + time.draft, timeline.submitted),
        timeline.submitted,
        timeline.finished,
        time.returned,
        time.returned + time.readback,
        time.ended,
    )
    for name, start, end in zip(
        ("between steps", "draft", "schedule", step.phase, "back to Python", "readback", "text"),
        edges,
        edges[1:],
        strict=False,
    ):
        if end > start:
            yield _slice(name, _HOST, start - origin, end - origin) | {"args": {"step": number, "case": step.case}}
    for row, workers in zip(rows, timeline.workers.tolist(), strict=True):
        args = {"layer": row["LAYER"], "rows": row["ROWS"], "bytes": row["BYTES"], "gap_ns": row[GAP_NS]}
        yield _slice(row["NAME"], _KERNELS, row[START_NS], row[START_NS] + row[KERNEL_NS]) | {"args": args}
        for lane, (start, end, busy) in enumerate(workers, _FIRST_WORKER):
            if busy:
                yield _slice(row["NAME"], lane, start - origin, end - origin)


def _slice(name: str, lane: int, start: int, end: int) -> dict[str, Any]:
    # A viewer rounds microseconds back to nanoseconds, and drops a slice that then overlaps the next. Hence the 2 ns.
    return {"ph": "X", "name": name, "pid": 1, "tid": lane, "ts": start / 1000, "dur": max(end - start - 2, 0) / 1000}
