"""What a step would take on more cores than this machine has: its work items are timed here, and replayed there."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ..base import Device
from ..cpu import CpuDevice
from ..errors import RingmillError
from ..workload import Workload

BARRIER_SECONDS = 5e-6  # assumed of 64 cores: to start a phase, hand over its inputs, and learn that it is done


class Phase(NamedTuple):
    """Work items that may run side by side. All of them finish before the next phase starts."""

    kernel: int
    planning: float  # seconds on one thread, before the items
    seconds: Sequence[float]  # of each item, on a core that has the memory to itself
    nbytes: Sequence[int]  # that each item reads from memory


@dataclass(frozen=True)
class Machine:
    workers: int
    bandwidth: float  # bytes per second, for all of them together
    barrier: float  # seconds
    speeds: Sequence[float] = ()  # of each worker, against the core that timed the items; all 1 if not given

    @classmethod
    def typical(cls, workers: int, bandwidth: float) -> Self:
        """Fewer cores lie closer together, so their barrier is shorter."""
        return cls(workers, bandwidth, BARRIER_SECONDS * math.log(workers, 64))


def rehearse(device: Device, workload: Workload, workers: int, repeats: int = 1) -> list[Phase]:
    """Run the workload on one thread, cut as it would be for `workers`. An item's time is its median."""
    if not isinstance(device, CpuDevice):
        raise RingmillError(f"{device.name} cannot time its work items; use cpu (--device)")
    program, phases = device.program(workload.ops), []
    for runs in zip(*(program.rehearse(workers) for _ in range(repeats)), strict=True):
        kernels, planning, items, nbytes = zip(*runs, strict=True)
        seconds = (np.median(items, axis=0) / 1e9).tolist()
        phases.append(Phase(kernels[0], float(np.median(planning)) / 1e9, seconds, nbytes[0]))
    return phases


def simulate(phase: Phase, machine: Machine) -> float:
    """The phase's seconds. Workers share out and steal its items as in cpu/native/pool.cpp.

    While the running items together ask for more than the bandwidth, all of them slow down alike. The order of events
    is therefore that of a machine with no such limit, and only the time between two events is stretched.
    """
    count, workers = len(phase.seconds), machine.workers
    speeds = machine.speeds or [1] * workers
    queues = [range(count * worker // workers, count * (worker + 1) // workers) for worker in range(workers)]
    demands = [nbytes / max(seconds, 1e-9) for nbytes, seconds in zip(phase.nbytes, phase.seconds, strict=True)]
    # When each worker is free, and the bandwidth that it asks for until then. Those with items of their own go first.
    events = sorted((0.0, not queue, worker, 0.0) for worker, queue in enumerate(queues))
    elapsed = clock = demand = 0.0
    while events:
        free_at, _, worker, released = heapq.heappop(events)
        elapsed += (free_at - clock) * max(1, demand / machine.bandwidth)
        clock, demand = free_at, demand - released
        if queue := queues[worker] or _steal(queues, worker):
            item, queues[worker] = queue[0], queue[1:]
            seconds, asked = phase.seconds[item] / speeds[worker], demands[item] * speeds[worker]
            heapq.heappush(events, (clock + seconds, not queues[worker], worker, asked))
            demand += asked
    return phase.planning + elapsed + (machine.barrier if count > 1 and workers > 1 else 0)


def _steal(queues: list[range], thief: int) -> range:
    """The later half of the nearest queue that has any items."""
    victim = min((worker for worker, queue in enumerate(queues) if queue), key=thief.__xor__, default=thief)
    queue = queues[victim]
    queues[victim] = queue[: len(queue) // 2]
    return queue[len(queue) // 2 :]
